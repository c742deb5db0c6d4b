"""What can be known about a call while it is being traced, without adding a guard on a size."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad

from .._unfused import is_exporting

_MOST_DIMENSIONS = 12
_DTYPES = (torch.float32, torch.float64, torch.bfloat16, torch.float16)


def known(condition: bool) -> bool:
    # Importing this takes a second, unless a compiler has done so already.
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    return statically_known_true(condition)


def is_plain(tensor: Any) -> bool:
    """Dynamo answers for the program's own tensor. Later stages of tracing have subclasses in its place."""
    return type(tensor) in (Tensor, nn.Parameter)


def suits_kernels(tensor: Any) -> bool:
    if not is_plain(tensor) or tensor.is_nested or tensor.layout != torch.strided:
        return False
    return tensor.device.type == "cpu" and tensor.dtype in _DTYPES and 0 < tensor.dim() <= _MOST_DIMENSIONS


def is_worth_a_kernel(x: Tensor, fewest_elements: int) -> bool:
    """Below `fewest_elements`, calling the kernel costs more than it saves. A dynamic size counts as large."""
    if is_exporting() or forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active():
        return False
    return suits_kernels(x) and not known(x.numel() < fewest_elements)


def broadcasts_to(tensor: Tensor, shape: torch.Size) -> bool:
    pairs = zip(tensor.shape[::-1], shape[::-1], strict=False)
    return tensor.dim() <= len(shape) and all(known(own == 1) or known(own == size) for own, size in pairs)
