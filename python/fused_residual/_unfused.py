"""activation(x) + residual in plain torch calls: for compilers and exporters, and for activations with no kernel."""

from collections.abc import Callable

import torch
from torch import Tensor

from ._activations import STOCK, Kernel
from ._options import NEW, OVER_RESIDUAL, OVER_X, Strategy, check_strategy


def with_stock(x: Tensor, residual: Tensor | None, kernel: Kernel, target: int, strategy: Strategy) -> Tensor:
    name, parameter = kernel
    stock = STOCK[name]
    shield_x = not stock.keeps_result and (_x_may_change(target, strategy) or name == "leaky_relu")
    return _run(x, residual, lambda t: stock.function(t, parameter), target, strategy, shield_x, stock.keeps_result)


def with_callable(
    x: Tensor, residual: Tensor | None, activation: Callable[[Tensor], Tensor], target: int, strategy: Strategy
) -> Tensor:
    shield_x = _x_may_change(target, strategy) or getattr(activation, "inplace", False)
    return _run(x, residual, activation, target, strategy, shield_x, shield_result=True)


def _x_may_change(target: int, strategy: Strategy) -> bool:
    return target != NEW or strategy in ("save", "compact")


def _run(
    x: Tensor,
    residual: Tensor | None,
    function: Callable[[Tensor], Tensor],
    target: int,
    strategy: Strategy,
    shield_x: bool,
    shield_result: bool,
) -> Tensor:
    """A clone shields what stock autograd keeps from what the caller is free to overwrite."""
    check_strategy(strategy, target)
    if target == OVER_RESIDUAL and residual is None:
        raise ValueError("inplace='residual' needs a residual")
    activated = function(x.clone() if shield_x else x)
    if residual is None:
        result = activated.clone() if shield_result and target == NEW else activated
    elif target == OVER_RESIDUAL:
        return residual.add_(activated)
    else:
        result = activated + residual
    if target != OVER_X:
        return result
    if isinstance(result, Tensor) and _category(result.dtype) > _category(x.dtype):
        raise RuntimeError(f"cannot write a result of type {result.dtype} over x of type {x.dtype}")
    return x.copy_(result)


def _category(dtype: torch.dtype) -> int:
    """torch.can_cast would break a compiled graph."""
    return 2 if dtype.is_complex else int(dtype.is_floating_point)
