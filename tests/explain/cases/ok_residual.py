"""kind: clean"""

import torch
from torch import nn

torch.manual_seed(0)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.a = nn.Sequential(nn.Conv2d(4, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(True))
        self.b = nn.Sequential(nn.Conv2d(4, 4, 3, padding=1), nn.BatchNorm2d(4))

    def forward(self, identity):
        out = self.b(self.a(identity))
        out += identity
        return out.relu_()


net = nn.Sequential(nn.Conv2d(3, 4, 1), nn.Dropout(0.1, True), nn.SiLU(True), Block(), Block())
opt = torch.optim.SGD(net.parameters(), 0.1, momentum=0.9)
for pictures in torch.randn(3, 2, 3, 6, 6):
    opt.zero_grad()
    (net(pictures) - net(pictures.flip(3))).square().mean().backward()
    opt.step()
