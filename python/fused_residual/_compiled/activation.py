"""activation(x) + residual in a compiled graph."""

from typing import Any

import torch
from torch import Tensor

from .. import _unfused
from .._activations import ONE_BIT, Kernel
from .._options import Inplace, Strategy, check_options, residual_to_overwrite
from .tracing import broadcasts_to, is_plain, is_worth_a_kernel, suits_kernels

# Inductor's tanh is a slow library call, and it is slow to store a ReLU's mask. For the other activations, fusing with
# the neighbours gains as much as the kernel would.
_FASTER_WHOLE = ("tanh", "gelu_tanh", *ONE_BIT)
_FEWEST_ELEMENTS = 2**14

_ops = torch.ops.fused_residual
_library = torch.library.Library("fused_residual", "FRAGMENT")
_library.define("_compiled(Tensor x, Tensor? residual, str activation, float parameter, str keep) -> Tensor")


def act_residual(x: Tensor, residual: Tensor | None, kernel: Kernel, inplace: Inplace, strategy: Strategy) -> Tensor:
    check_options(inplace, strategy)
    whole = kernel[0] in _FASTER_WHOLE and is_worth_a_kernel(x, _FEWEST_ELEMENTS)
    if not whole or not (residual is None or (suits_kernels(residual) and broadcasts_to(residual, x.shape))):
        return _unfused.with_stock(x, residual, kernel, inplace, strategy)
    if strategy == "compact" or (strategy == "auto" and kernel[0] in ONE_BIT):
        keep = "codes"
    else:
        keep = "copy" if inplace or strategy == "save" else "input"
    result: Tensor = _ops._compiled.default(x, residual, *kernel, keep)
    if not inplace:
        return result
    return (x if inplace is True else residual_to_overwrite(residual)).copy_(result)


@torch.library.impl(_library, "_compiled", "CompositeImplicitAutograd")
def _trace_or_run(x: Tensor, residual: Tensor | None, activation: str, parameter: float, keep: str) -> Tensor:
    if is_plain(x):
        strategy = {"input": "recompute", "copy": "save", "codes": "compact"}[keep]
        return _ops.act_residual.default(x, residual, activation, parameter, strategy)
    needed = torch.is_grad_enabled() and x.requires_grad
    return _Traced.apply(x, residual, activation, parameter, keep if needed else "nothing")


class _Traced(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, residual: Tensor | None, activation: str, parameter: float, keep: str) -> Tensor:
        dtype = x.dtype if residual is None else torch.promote_types(x.dtype, residual.dtype)
        result, kept = _ops._compiled_forward.default(x, residual, dtype, activation, parameter, keep)
        ctx.save_for_backward(x if keep == "input" else kept)
        ctx.settings = x.dtype, activation, parameter
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        for_x, for_residual = ctx.needs_input_grad[:2]
        grad_x = _ops._compiled_backward.default(grad, *ctx.saved_tensors, *ctx.settings) if for_x else None
        return grad_x, grad if for_residual else None, None, None, None


@torch.library.register_fake("fused_residual::_compiled_forward")
def _forward_shapes(
    x: Tensor, residual: Tensor | None, dtype: torch.dtype, activation: str, parameter: float, keep: str
) -> tuple[Tensor, Tensor]:
    if keep == "codes":
        count = (x.numel() + 7) // 8 if activation in ONE_BIT else x.numel()
        kept = x.new_empty(count + x.dim(), dtype=torch.uint8)
    else:
        kept = torch.empty_like(x) if keep == "copy" else x.new_empty(0)
    return torch.empty_like(x, dtype=dtype), kept


@torch.library.register_fake("fused_residual::_compiled_backward")
def _backward_shape(grad: Tensor, kept: Tensor, dtype: torch.dtype, activation: str, parameter: float) -> Tensor:
    return torch.empty_like(grad if kept.dtype == torch.uint8 else kept, dtype=dtype)
