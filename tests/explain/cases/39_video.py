"""kind: carried-state"""

import torch
from torch import nn

torch.manual_seed(0)


class Tracker(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix = nn.Conv2d(5, 3, 3, padding=1)
        self.scene = torch.zeros(1, 3, 6, 6)

    def forward(self, frame):
        self.scene = torch.tanh(self.mix(torch.cat([frame, self.scene], 1)))  # <- saves
        return self.scene.mean()


tracker = Tracker()
opt = torch.optim.SGD(tracker.parameters(), 0.1)
for frame in torch.randn(3, 1, 2, 6, 6):
    opt.zero_grad()
    (tracker(frame) - 1).square().backward(retain_graph=True)
    opt.step()  # <- overwrites
