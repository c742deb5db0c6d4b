"""kind: clean"""

import torch
from torch import nn

torch.manual_seed(0)
net = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3))
opt = torch.optim.SGD(net.parameters(), 0.1)
held_out, reports = torch.randn(5, 4), []
for rows in torch.randn(3, 6, 4):
    report = net(held_out).softmax(1)
    report *= 100
    reports.append(report)
    opt.zero_grad()
    net(rows).square().mean().backward()
    opt.step()
print(round(reports[-1].max().item(), 2))
