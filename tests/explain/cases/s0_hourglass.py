"""kind: forward-overwrite"""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


class Hourglass(nn.Module):
    def __init__(self):
        super().__init__()
        self.enter = nn.Sequential(nn.Conv2d(1, 3, 3, padding=1), nn.BatchNorm2d(3), nn.Tanh())
        self.shrink = nn.Sequential(nn.Conv2d(3, 5, 2, 2), nn.BatchNorm2d(5), nn.Tanh())
        self.grow = nn.Sequential(nn.ConvTranspose2d(5, 3, 2, 2), nn.BatchNorm2d(3), nn.Tanh())
        self.leave = nn.Conv2d(3, 1, 1)

    def forward(self, picture):
        near = self.enter(picture)
        far = self.grow(self.shrink(near))  # <- saves
        far += near  # <- overwrites
        return self.leave(far)


net = Hourglass()
picture = torch.rand(2, 1, 8, 8)
F.mse_loss(net(picture), picture).backward()
