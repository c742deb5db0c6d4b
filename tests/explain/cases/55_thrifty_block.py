"""kind: silent"""

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

torch.manual_seed(0)
layer, rows = nn.Linear(4, 4), torch.randn(6, 4)
(right,) = torch.autograd.grad((layer(rows).tanh() + rows).square().sum(), layer.weight)


def block(t):
    u = layer(t).tanh()  # <- saves
    u += t  # <- overwrites
    return u.square().sum()


(wrong,) = torch.autograd.grad(checkpoint(block, rows, use_reentrant=False), layer.weight)
print(f"wrong {wrong.norm():.4f} right {right.norm():.4f}")
