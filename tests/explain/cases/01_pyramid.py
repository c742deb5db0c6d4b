"""kind: forward-overwrite"""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
convs = nn.ModuleList(nn.Conv2d(3, 4, 1) for _ in range(3))
images = [torch.randn(2, 3, s, s) for s in (16, 8, 4)]
levels = []
for conv, image in zip(convs, images, strict=True):
    levels.append(F.relu(conv(image)))  # <- saves
for k in (2, 1):
    levels[k - 1] += F.interpolate(levels[k], scale_factor=2)  # <- overwrites
levels[0].square().mean().backward()
