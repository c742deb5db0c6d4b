"""kind: silent"""

import torch
from torch import nn

torch.manual_seed(0)


class Sine(torch.autograd.Function):
    @staticmethod
    def forward(ctx, t):
        ctx.angle = t
        return t.sin()

    @staticmethod
    def backward(ctx, upstream):
        return upstream * ctx.angle.cos()


layer, rows = nn.Linear(4, 4), torch.randn(6, 4)
(right,) = torch.autograd.grad((layer(rows) + layer(rows).sin()).sum(), layer.weight)
stream = layer(rows)
wave = Sine.apply(stream)  # <- saves
stream += wave  # <- overwrites
(wrong,) = torch.autograd.grad(stream.sum(), layer.weight)
print(f"wrong {wrong.norm():.4f} right {right.norm():.4f}")
