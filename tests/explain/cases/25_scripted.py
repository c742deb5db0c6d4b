"""kind: forward-overwrite"""

import torch
from torch import nn

torch.manual_seed(0)


@torch.jit.script
def blend(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    c = torch.sigmoid(a)  # <- saves
    c += b  # <- overwrites
    return c


layer = nn.Linear(4, 4)
rows = torch.randn(3, 4)
blend(layer(rows), rows).square().mean().backward()
