"""The activations that have kernels, and how to recognise one in a name or a stock module."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules import module as every_module

Activation = str | Callable[[Tensor], Tensor]
Kernel = tuple[str, float]  # the name, and the activation's one setting


class Stock(NamedTuple):
    function: Callable[[Tensor, float], Tensor]
    keeps_result: bool = False  # otherwise stock autograd keeps the input
    default_parameter: float = 0.0


STOCK = {
    "tanh": Stock(lambda x, _: torch.tanh(x), keeps_result=True),
    "sigmoid": Stock(lambda x, _: torch.sigmoid(x), keeps_result=True),
    "relu": Stock(lambda x, _: torch.relu(x), keeps_result=True),
    "leaky_relu": Stock(F.leaky_relu, default_parameter=0.01),
    "elu": Stock(F.elu, default_parameter=1.0),
    "silu": Stock(lambda x, _: F.silu(x)),
    "gelu": Stock(lambda x, _: F.gelu(x)),
    "gelu_tanh": Stock(lambda x, _: F.gelu(x, approximate="tanh")),
}
ONE_BIT = ("relu", "leaky_relu")
BY_NAME = {name: (name, stock.default_parameter) for name, stock in STOCK.items()}

# Keyed by `forward`, so that a subclass counts unless it computes something else.
_KERNEL_READERS: dict[object, Callable[[Any], Kernel | None]] = {
    nn.Tanh.forward: lambda _: BY_NAME["tanh"],
    nn.Sigmoid.forward: lambda _: BY_NAME["sigmoid"],
    nn.ReLU.forward: lambda _: BY_NAME["relu"],
    nn.LeakyReLU.forward: lambda module: ("leaky_relu", module.negative_slope),
    nn.ELU.forward: lambda module: ("elu", module.alpha),
    nn.SiLU.forward: lambda _: BY_NAME["silu"],
    nn.GELU.forward: lambda module: BY_NAME.get({"none": "gelu", "tanh": "gelu_tanh"}.get(module.approximate, "")),
}


def must_be_called(module: nn.Module) -> bool:
    """Whether someone would notice if the module's work were done without calling it."""
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or "forward" in module.__dict__
        or type(module).__call__ is not nn.Module.__call__
        or (every_module._has_any_global_hook() and _has_users_global_hook())
    )


def _has_users_global_hook() -> bool:
    """Those of torch's own tools, such as FlopCounterMode, only look on, and should see the usual path."""
    hooks = (
        *every_module._global_forward_hooks.values(),
        *every_module._global_forward_pre_hooks.values(),
        *every_module._global_backward_hooks.values(),
        *every_module._global_backward_pre_hooks.values(),
    )
    return not all(str(getattr(hook, "__module__", "")).startswith("torch.") for hook in hooks)


def forward_of(kind: type) -> object:
    """None for a scripted module's class, which raises when asked."""
    return getattr(kind, "forward", None)


def module_kernel(module: nn.Module) -> Kernel | None:
    """The kernel that computes what the module's class does."""
    kind = type(module)
    reader = _KERNEL_READERS.get(forward_of(kind))
    if reader is None and hasattr(kind, "stock_class"):
        reader = _KERNEL_READERS.get(kind.stock_class.forward)
    return reader(module) if reader else None


def find_kernel(activation: Activation) -> Kernel | None:
    """None for an activation that has to be called as it is."""
    if isinstance(activation, str):
        if activation not in BY_NAME:
            raise ValueError(f"unknown activation {activation!r}; pass a module, or one of {', '.join(STOCK)}")
        return BY_NAME[activation]
    if isinstance(activation, nn.Module):
        return None if must_be_called(activation) else module_kernel(activation)
    if isinstance(activation, type) or not callable(activation):
        raise TypeError(f"activation must be a name, a module instance or a function, not {activation!r}")
    return None
