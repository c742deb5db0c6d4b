"""kind: forward-overwrite"""

import torch
from torch import nn

torch.manual_seed(0)


class Unit(nn.Module):
    def __init__(self):
        super().__init__()
        self.side = nn.Conv2d(4, 6, 1)
        self.main = nn.Sequential(nn.LeakyReLU(0.2, True), nn.Conv2d(4, 6, 3, padding=1))

    def forward(self, t):
        a = self.side(t)  # <- saves
        b = self.main(t)  # <- overwrites
        return a + b


net = nn.Sequential(nn.Conv2d(3, 4, 1), Unit())
net(torch.randn(2, 3, 6, 6)).square().mean().backward()
