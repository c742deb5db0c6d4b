"""kind: stale-graph"""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
maker = nn.Sequential(nn.Linear(6, 3), nn.Linear(3, 6))
judge = nn.Linear(6, 1)
maker_opt = torch.optim.Adam(maker.parameters(), 0.01)
judge_opt = torch.optim.Adam(judge.parameters(), 0.01)
rows = torch.rand(5, 6)
made = maker(rows)  # <- saves
maker_opt.zero_grad()
F.mse_loss(made, rows).backward(retain_graph=True)
maker_opt.step()  # <- overwrites
judge_opt.zero_grad()
F.mse_loss(judge(made), torch.rand(5, 1)).backward()
judge_opt.step()
