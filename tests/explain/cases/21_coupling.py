"""kind: forward-overwrite"""

import torch
from torch import nn

torch.manual_seed(0)
conditioner = nn.Linear(3, 8)
both = conditioner(torch.randn(5, 3))
shift, stretch = both[:, :4], both[:, 4:]
penalty = shift.square().mean()  # <- saves
stretch.mul_(0.5)  # <- overwrites
moved = torch.randn(5, 4) * stretch.exp() + shift
(moved.square().mean() + penalty).backward()
