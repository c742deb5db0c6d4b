"""kind: stale-graph"""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
policy = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3))
opt = torch.optim.SGD(policy.parameters(), 0.1)
seen, moves, edge = torch.randn(10, 4), torch.randint(3, (10,)), torch.randn(10)
before = -F.cross_entropy(policy(seen), moves, reduction="none")  # <- saves
for _epoch in range(3):
    now = -F.cross_entropy(policy(seen), moves, reduction="none")
    loss = -((now - before).exp().clamp(0.8, 1.2) * edge).mean()
    opt.zero_grad()
    loss.backward(retain_graph=True)
    opt.step()  # <- overwrites
