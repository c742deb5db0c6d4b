"""kind: forward-overwrite"""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
project = nn.Linear(5, 8)
locate = nn.Conv1d(8, 8, 3, padding=1, groups=2)
frames = project(torch.randn(2, 10, 5))
where = F.gelu(locate(frames.transpose(1, 2)))  # <- saves
frames += where.transpose(1, 2)  # <- overwrites
frames.square().mean().backward()
