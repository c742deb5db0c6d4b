"""kind: forward-overwrite"""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
trunk = nn.Linear(4, 12)
rows = torch.randn(5, 4)
raw = F.relu(trunk(rows))  # <- saves
grid = raw.view(5, 2, 6)
knots = grid[..., :3]
knots /= 4.0  # <- overwrites
(knots.softmax(-1) * grid[..., 3:]).sum().backward()
