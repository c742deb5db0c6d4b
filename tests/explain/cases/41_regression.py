"""kind: carried-state"""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(3, 6), nn.ReLU(), nn.Linear(6, 1))
opt = torch.optim.SGD(model.parameters(), 0.1)
cost = 0
for rows in torch.randn(3, 8, 3):
    guess = model(rows)  # <- saves
    cost = cost + F.mse_loss(guess, rows.sum(1, keepdim=True))
    opt.zero_grad()
    cost.backward(retain_graph=True)
    opt.step()  # <- overwrites
