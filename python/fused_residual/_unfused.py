"""activation(x) + residual in plain torch calls: for compilers and exporters, and for activations with no kernel.

Stock autograd keeps an activation's input or its result. A copy shields whichever the caller is free to overwrite.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from ._activations import ONE_BIT, STOCK, Kernel, module_kernel
from ._options import Inplace, Strategy, check_options, residual_to_overwrite


def with_stock(x: Tensor, residual: Tensor | None, kernel: Kernel, inplace: Inplace, strategy: Strategy) -> Tensor:
    check_options(inplace, strategy)
    name, parameter = kernel
    stock = STOCK[name]
    if _x_will_change(x, residual, inplace, strategy):
        x_kept = _lasting_copy(x)
    else:
        # The residual may be a view of x, and a one-bit kernel would not have kept x.
        x_kept = x.clone() if not stock.keeps_result and (inplace or name in ONE_BIT) else x
    return _deliver(stock.function(x_kept, parameter), x, residual, inplace, stock.keeps_result)


def with_callable(
    x: Tensor, residual: Tensor | None, activation: Callable[[Tensor], Tensor], inplace: Inplace, strategy: Strategy
) -> Tensor:
    check_options(inplace, strategy)
    if isinstance(activation, nn.Module) and (kernel := module_kernel(activation)) and STOCK[kernel[0]].keeps_result:
        _mark_for_checkpoints(x)
    shielded = inplace or _x_will_change(x, residual, inplace, strategy) or getattr(activation, "inplace", False)
    return _deliver(activation(_lasting_copy(x) if shielded else x), x, residual, inplace, is_kept=True)


def _mark_for_checkpoints(x: Tensor) -> None:
    """Saves one more tensor, so that a checkpoint raises if only one of its two runs had hooks on the module.

    The other run takes the kernel, which keeps the input where stock keeps the result, and the two look alike.
    """
    if isinstance(x, Tensor) and x.requires_grad and not torch.compiler.is_compiling():
        torch.zeros(0, device="cpu", requires_grad=True).exp()


def _x_will_change(x: Tensor, residual: Tensor | None, inplace: Inplace, strategy: Strategy) -> bool:
    return inplace is True or (bool(inplace) and x is residual) or strategy in ("save", "compact")


def _lasting_copy(tensor: Tensor) -> Tensor:
    """Inductor removes a clone and would then keep the original. It fuses a flip of no dimensions, but keeps it."""
    compiling = torch.compiler.is_compiling() and not is_exporting()
    if compiling and type(tensor) is Tensor and tensor.requires_grad and torch.is_grad_enabled():
        return tensor.flip(())
    return tensor.clone()


def is_exporting() -> bool:
    """Dynamo in torch 2.11 answers True to every call of is_exporting(), but reads the flag behind it rightly."""
    return getattr(torch.compiler, "_is_exporting_flag", True) and torch.compiler.is_exporting()


def _deliver(activated: Tensor, x: Tensor, residual: Tensor | None, inplace: Inplace, is_kept: bool) -> Tensor:
    if inplace == "residual":
        return residual_to_overwrite(residual).add_(activated)
    if residual is None and not inplace:
        return _lasting_copy(activated) if is_kept else activated
    result = activated if residual is None else activated + residual
    if not inplace:
        return result
    if isinstance(result, Tensor) and _category(result.dtype) > _category(x.dtype):
        raise RuntimeError(f"cannot write a result of type {result.dtype} over x of type {x.dtype}")
    if isinstance(result, Tensor) and not x.is_nested and result.shape != x.shape:
        raise RuntimeError(f"cannot write a result of shape {list(result.shape)} over x of shape {list(x.shape)}")
    return x.copy_(result)


def _category(dtype: torch.dtype) -> int:
    """torch.can_cast would break a compiled graph."""
    return 2 if dtype.is_complex else int(dtype.is_floating_point)
