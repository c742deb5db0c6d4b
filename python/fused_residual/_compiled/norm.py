"""The BatchNorm block in a compiled graph."""

from typing import Any

import torch
from torch import Tensor
from torch._prims_common import suggest_memory_format

from .._activations import Kernel
from .tracing import is_plain, is_worth_a_kernel, known, suits_kernels

_FEWEST_ELEMENTS = 2**17
_KEPT_COEFFICIENTS = 4

_ops = torch.ops.fused_residual
_library = torch.library.Library("fused_residual", "FRAGMENT")
_library.define(
    "_compiled_norm(Tensor x, Tensor? residual, Tensor weight, Tensor bias, Tensor(a!) running_mean, "
    "Tensor(b!) running_var, float momentum, float eps, str activation, float parameter) -> Tensor"
)


def norm_stays_whole(x: Tensor, norm: Any) -> bool:
    """For the usual BatchNorm in training. In eval it is one elementwise step, which Inductor fuses well."""
    if not (norm.training and norm.track_running_stats and norm.momentum is not None and norm.eps > 0):
        return False
    if not is_worth_a_kernel(x, _FEWEST_ELEMENTS) or x.dim() < 2 or not known(x.numel() > x.size(1)):
        return False
    vectors = (norm.weight, norm.bias, norm.running_mean, norm.running_var)
    if not all(suits_kernels(vector) and vector.dim() == 1 and vector.size(0) == x.size(1) for vector in vectors):
        return False
    return all(vector.dtype == vectors[0].dtype for vector in vectors) and vectors[0].dtype in (x.dtype, _wide(x))


def norm_act_residual(x: Tensor, residual: Any, norm: Any, kernel: Kernel) -> Tensor:
    norm._check_input_dim(x)
    alike = suits_kernels(residual) and residual.dtype == x.dtype and residual.dim() == x.dim()
    alike = alike and all(known(own == size) for own, size in zip(residual.shape, x.shape, strict=True))
    state = (norm.weight, norm.bias, norm.running_mean, norm.running_var, norm.momentum, norm.eps)
    result: Tensor = _ops._compiled_norm.default(x, residual if alike else None, *state, *kernel)
    if norm.num_batches_tracked is not None:
        norm.num_batches_tracked.add_(1)
    return result if alike or residual is None else result + residual


def _wide(x: Tensor) -> torch.dtype:
    return torch.float64 if x.dtype == torch.float64 else torch.float32


@torch.library.impl(_library, "_compiled_norm", "CompositeImplicitAutograd")
def _trace_or_run(
    x: Tensor, residual: Tensor | None, weight: Tensor, bias: Tensor, mean: Tensor, variance: Tensor, *settings: Any
) -> Tensor:
    if is_plain(x):
        return _ops.norm_act_residual.default(x, residual, weight, bias, mean, variance, True, *settings)
    result, new_mean, new_variance = _Traced.apply(x, residual, weight, bias, mean, variance, *settings)
    mean.copy_(new_mean)
    variance.copy_(new_variance)
    return result


class _Traced(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, residual: Tensor | None, weight: Tensor, *rest: Any) -> tuple[Tensor, ...]:
        result, coefficients, *statistics = _ops._compiled_norm_forward.default(x, residual, weight, *rest)
        ctx.save_for_backward(x, coefficients)
        ctx.mark_non_differentiable(*statistics)
        ctx.settings = weight.dtype, *rest[-3:]
        return result, *statistics

    @staticmethod
    def backward(ctx: Any, grad: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        grad_x, grad_weight, grad_bias = _ops._compiled_norm_backward.default(grad, *ctx.saved_tensors, *ctx.settings)
        gradients = (grad_x, grad, grad_weight, grad_bias)
        return tuple(gradients[edge] if wanted else None for edge, wanted in enumerate(ctx.needs_input_grad))


def _dense_like(x: Tensor) -> Tensor:
    return torch.empty_like(x, memory_format=suggest_memory_format(x))


@torch.library.register_fake("fused_residual::_compiled_norm_forward")
def _forward_shapes(x: Tensor, residual: Tensor | None, weight: Tensor, *_: Any) -> tuple[Tensor, ...]:
    coefficients = x.new_empty(_KEPT_COEFFICIENTS, x.size(1), dtype=_wide(x))
    return _dense_like(x), coefficients, weight.new_empty(weight.shape), weight.new_empty(weight.shape)


@torch.library.register_fake("fused_residual::_compiled_norm_backward")
def _backward_shapes(grad: Tensor, x: Tensor, coefficients: Tensor, dtype: torch.dtype, *_: Any) -> tuple[Tensor, ...]:
    return _dense_like(x), x.new_empty(x.size(1), dtype=dtype), x.new_empty(x.size(1), dtype=dtype)
