"""kind: carried-state"""

import torch
from torch import nn

torch.manual_seed(0)
net = nn.Sequential(nn.Linear(2, 10), nn.ReLU(), nn.Linear(10, 1))
opt = torch.optim.Adam(net.parameters(), 0.01)
points = torch.rand(20, 2)
level = torch.ones(())
for _ in range(3):
    fresh = net(points).mean()  # <- saves
    level = 0.3 * level + 0.7 * fresh
    opt.zero_grad()
    level.square().backward(retain_graph=True)
    opt.step()  # <- overwrites
