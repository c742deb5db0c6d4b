"""kind: forward-overwrite"""

import torch
from torch import nn

torch.manual_seed(0)
scorer = nn.Conv2d(3, 1, 3, padding=1)
picture = torch.randn(2, 3, 8, 8)
heat = torch.relu(scorer(picture))  # <- saves
rim = torch.ones(8, 8, dtype=torch.bool)
rim[1:-1, 1:-1] = False
heat[:, :, rim] = 0  # <- overwrites
(picture * heat).square().mean().backward()
