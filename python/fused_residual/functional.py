"""The operations as functions. None of them keeps the tensor that it returns."""

from numbers import Number

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling, is_dynamo_compiling
from torch.utils.checkpoint import _StopRecomputationError

from . import _compiled, _unfused
from ._activations import BY_NAME, Activation, Kernel, find_kernel, forward_of, must_be_called
from ._extension import _C
from ._options import Inplace, Strategy, check_options, residual_to_overwrite

_ops = torch.ops.fused_residual
_BATCH_NORM_FORWARD = nn.BatchNorm2d.forward
_STOCK_BATCH_NORMS = (nn.BatchNorm2d, nn.BatchNorm1d, nn.BatchNorm3d)
_NORM_STATE = ("weight", "bias", "running_mean", "running_var", "num_batches_tracked")


def tanh_residual(
    x: Tensor, residual: Tensor | None, *, inplace: Inplace = False, strategy: Strategy = "auto"
) -> Tensor:
    """`tanh(x) + residual`; see `act_residual`."""
    return run_kernel(x, residual, BY_NAME["tanh"], inplace, strategy)


def act_residual(
    x: Tensor,
    residual: Tensor | None,
    activation: Activation,
    *,
    inplace: Inplace = False,
    strategy: Strategy = "auto",
) -> Tensor:
    """`activation(x) + residual`, in one pass. The result may be overwritten before backward.

    Args:
        residual: added with stock broadcasting and type promotion; None for the activation alone.
        activation: a name such as "silu", or a module. A module with no kernel is called as it is.
        inplace: False for a new tensor, True to write over `x`, "residual" to write over `residual`.
        strategy: what backward keeps. "recompute": `x` itself, which must then stay unchanged. "save": a copy.
            "compact": 1 bit per element for relu and leaky_relu, else an 8-bit derivative. "auto": the least that
            is exact.
    """
    kernel = find_kernel(activation)
    if kernel is None:
        return _unfused.with_callable(x, residual, activation, inplace, strategy)  # type: ignore[arg-type]
    return run_kernel(x, residual, kernel, inplace, strategy)


def run_kernel(x: Tensor, residual: Tensor | None, kernel: Kernel, inplace: Inplace, strategy: Strategy) -> Tensor:
    if not is_dynamo_compiling():
        result = _C.act_residual(x, residual, kernel, inplace, strategy)
        if result is not None:
            return result
    if is_dynamo_compiling():
        return _compiled.act_residual(x, residual, kernel, inplace, strategy)
    if is_compiling():
        return _unfused.with_stock(x, residual, kernel, inplace, strategy)
    check_options(inplace, strategy)
    _check_tensor("x", x)
    if inplace == "residual":
        _check_tensor("residual", residual_to_overwrite(residual))
        return _ops.act_residual_into_.default(residual, x, *kernel, strategy)
    if isinstance(residual, Number):
        if (scalar := _as_operand(residual, x)) is not None:
            return run_kernel(x, scalar, kernel, inplace, strategy)
        return _unfused.with_stock(x, residual, kernel, inplace, strategy)
    if residual is not None:
        _check_tensor("residual", residual)
    return (_ops.act_residual_ if inplace else _ops.act_residual).default(x, residual, *kernel, strategy)


def norm_act_residual(x: Tensor, residual: Tensor | None, norm: nn.Module, activation: Activation) -> Tensor:
    """`activation(norm(x)) + residual`. With a stock BatchNorm it is one operation, which keeps only `x`.

    Any other `norm` is called as it is. Either way `norm` stays the owner of its parameters and statistics.
    """
    kernel = find_kernel(activation)
    if kernel is not None and is_fusable_norm(norm) and type(x) in (Tensor, nn.Parameter):
        if is_dynamo_compiling() and _compiled.norm_stays_whole(x, norm):
            return _compiled.norm_act_residual(x, residual, norm, kernel)
        if is_compiling():  # plain operations let the compiler recompute them from x, and keep nothing else
            return _unfused.with_stock(norm(x), residual, kernel, False, "auto")
        if residual is None or isinstance(residual, Tensor):
            return _batch_norm_act_residual(x, residual, norm, kernel)  # type: ignore[arg-type]
        if not isinstance(residual, Number):
            _check_tensor("residual", residual)
    check_norm(norm)
    if is_fusable_norm(norm):
        _check_tensor("x", x)
    return act_residual(norm(x), residual, activation)


def check_norm(norm: object) -> None:
    if isinstance(norm, type) or not callable(norm):
        raise TypeError(f"norm must be a module instance, such as nn.BatchNorm2d(64), not {norm!r}")


def is_fusable_norm(norm: nn.Module) -> bool:
    return forward_of(type(norm)) is _BATCH_NORM_FORWARD and not must_be_called(norm)


def _batch_norm_act_residual(x: Tensor, residual: Tensor | None, norm: nn.BatchNorm2d, kernel: Kernel) -> Tensor:
    if norm.eps <= 0:  # which torch versions refuse differs
        return run_kernel(norm(x), residual, kernel, False, "auto")
    norm._check_input_dim(x)
    weight, bias, mean, variance, batches = _state_of(norm)
    if not norm.training:
        batches = None
    elif not norm.track_running_stats:
        mean = variance = batches = None
    momentum = norm.momentum
    if momentum is None:
        momentum = 0.0 if batches is None else 1 / (int(batches) + 1)
    batch_statistics = norm.training or (mean is None and variance is None)
    arguments = (x, residual, weight, bias, mean, variance, batch_statistics, momentum, norm.eps, *kernel)
    try:
        result = _C.norm_act_residual(*arguments)
        if result is None:
            result = _ops.norm_act_residual.default(*arguments)
    except _StopRecomputationError:  # a checkpoint has all that it needs, and the statistics have moved
        _count_batch(batches)
        raise
    _count_batch(batches)
    return result


def _count_batch(batches: Tensor | None) -> None:
    if batches is not None and not _C.increment(batches):
        batches.add_(1)


def _state_of(norm: nn.BatchNorm2d) -> tuple[Tensor | None, ...]:
    """From the module's tables if nothing can shadow them: Module.__getattr__ costs as much as a small kernel."""
    if type(norm) not in _STOCK_BATCH_NORMS or not norm.__dict__.keys().isdisjoint(_NORM_STATE):
        return tuple(getattr(norm, name) for name in _NORM_STATE)
    parameters, buffers = norm._parameters, norm._buffers
    affine = parameters["weight"], parameters["bias"]
    return *affine, buffers["running_mean"], buffers["running_var"], buffers["num_batches_tracked"]


def _as_operand(number: object, x: Tensor) -> Tensor | None:
    """The number as a tensor that a CPU kernel adds to x as stock adds the number, if there is such a tensor."""
    # With no dimensions of its own, x would be promoted to the other tensor's dtype.
    suits = type(x) in (Tensor, nn.Parameter) and x.is_cpu and x.is_floating_point() and x.dim() > 0
    if not suits or not isinstance(number, int | float):
        return None
    exact = torch.scalar_tensor(number, dtype=torch.float64, device=x.device)
    return exact if x.dtype == torch.float64 else exact.float()


def _check_tensor(name: str, value: object) -> None:
    if not isinstance(value, Tensor) and not hasattr(value, "__torch_function__"):
        raise TypeError(f"{name} must be a Tensor, not {type(value).__name__}")
