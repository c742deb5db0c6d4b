"""kind: clean"""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
net = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ELU(inplace=True), nn.Linear(8, 3))
opt = torch.optim.AdamW(net.parameters(), 0.01, foreach=True)
shadow = [p.detach().clone() for p in net.parameters()]
for k, rows in enumerate(torch.randn(6, 5, 4), 1):
    rows -= rows.mean(0)
    scores = net(rows)
    scores.masked_fill_(torch.tensor([False, False, True]), -1e9)
    loss = F.cross_entropy(scores, torch.randint(2, (5,)))
    loss /= 3
    loss.backward()
    if k % 3 == 0:
        nn.utils.clip_grad_norm_(net.parameters(), 1.0)
        opt.step()
        opt.zero_grad()
        with torch.no_grad():
            for s, p in zip(shadow, net.parameters(), strict=True):
                s.lerp_(p.clamp_(-1, 1), 0.1)
