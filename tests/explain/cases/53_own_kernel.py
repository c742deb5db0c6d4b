"""kind: silent"""

import torch
from torch import nn

torch.manual_seed(0)


class HalfSquare(torch.autograd.Function):
    @staticmethod
    def forward(ctx, t):
        raw = t.detach().numpy()
        raw -= 1.0  # <- overwrites
        ctx.save_for_backward(t)
        return torch.tensor(0.5 * float((raw * raw).sum()))

    @staticmethod
    def backward(ctx, upstream):
        return upstream * ctx.saved_tensors[0]


layer, rows = nn.Linear(4, 3), torch.randn(6, 4)
(right,) = torch.autograd.grad(0.5 * (layer(rows).softmax(1) - 1).square().sum(), layer.weight)
shares = layer(rows).softmax(1)  # <- saves
(wrong,) = torch.autograd.grad(HalfSquare.apply(shares), layer.weight)
print(f"wrong {wrong.norm():.4f} right {right.norm():.4f}")
