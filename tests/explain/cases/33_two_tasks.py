"""kind: stale-graph"""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
trunk = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 6))
namer, copier = nn.Linear(6, 3), nn.Linear(6, 4)
name_opt = torch.optim.SGD([*trunk.parameters(), *namer.parameters()], 0.1)
copy_opt = torch.optim.SGD([*trunk.parameters(), *copier.parameters()], 0.1)
rows, names = torch.randn(8, 4), torch.randint(3, (8,))
common = trunk(rows)  # <- saves
F.cross_entropy(namer(common), names).backward(retain_graph=True)
name_opt.step()  # <- overwrites
copy_opt.zero_grad()
F.mse_loss(copier(common), rows).backward()
copy_opt.step()
