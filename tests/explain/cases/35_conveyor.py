"""kind: stale-graph"""

import torch
from torch import nn

torch.manual_seed(0)
stage = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
opt = torch.optim.SGD(stage.parameters(), 0.1)
pending = []
for rows in torch.randn(4, 5, 4):
    pending.append(stage(rows).square().mean())  # <- saves
    if len(pending) == 2:
        opt.zero_grad()
        pending.pop(0).backward()
        opt.step()  # <- overwrites
