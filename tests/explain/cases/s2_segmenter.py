"""kind: forward-overwrite"""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


class Stage(nn.Module):
    def __init__(self, width_in, width_out):
        super().__init__()
        self.bypass = nn.Conv2d(width_in, width_out, 1)
        self.early = nn.Sequential(nn.Conv2d(width_in, width_out, 3, padding=1), nn.ReLU())
        self.late = nn.Sequential(nn.Conv2d(width_out, width_out, 3, padding=1), nn.ReLU())

    def forward(self, t):
        around = self.bypass(t)
        t = self.early(t)
        t = self.late(t)  # <- saves
        t += around  # <- overwrites
        return t


net = nn.Sequential(Stage(1, 4), nn.Conv2d(4, 1, 1))
outline = net(torch.rand(2, 1, 8, 8)).clamp(0, 1)
F.mse_loss(outline, torch.rand(2, 1, 8, 8)).backward()
