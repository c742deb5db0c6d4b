"""The classes that patched modules take on.

A module is patched by changing its class to a subclass, so it stays the same object: its hooks, its parameters and
every reference to it are untouched.
"""

import functools
import inspect
from typing import Any

from torch import Tensor, nn

from .. import _unfused
from .._activations import ONE_BIT, find_kernel, forward_of, module_kernel
from .._options import Strategy
from ..functional import is_fusable_norm, norm_act_residual, run_kernel

_ALWAYS_KEEP_RESULT = {
    kind.forward for kind in (nn.ReLU, nn.Tanh, nn.Sigmoid, nn.Softmax, nn.Softmin, nn.Softmax2d, nn.LogSoftmax)
}
_KEEP_RESULT_IN_PLACE = {kind.forward for kind in (nn.LeakyReLU, nn.ELU, nn.SELU, nn.CELU, nn.RReLU)}
_STOCK_CLASSES = {getattr(nn, name) for name in nn.modules.activation.__all__} - {nn.MultiheadAttention}
_KEEP_INPUT = {kind.forward for kind in _STOCK_CLASSES - {nn.Tanhshrink}} - _ALWAYS_KEEP_RESULT
_HEED_INPLACE = {kind.forward for kind in _STOCK_CLASSES if "inplace" in inspect.signature(kind).parameters}


class Patched(nn.Module):
    stock_class: type[nn.Module]
    mixin: type["Patched"]

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return restore, (self.mixin.__name__, self.stock_class), self.__getstate__()


class InplaceSafe(Patched):
    """An activation whose input and result may both be overwritten."""

    def forward(self, input: Tensor) -> Tensor:
        forward = self.stock_class.forward
        inplace = forward in _HEED_INPLACE and bool(self.inplace)
        kernel = module_kernel(self)
        if kernel is None:
            strategy: Strategy = "save" if forward in _KEEP_INPUT else "auto"
            return _unfused.with_callable(input, None, functools.partial(forward, self), inplace, strategy)
        return run_kernel(input, None, kernel, inplace, "auto" if kernel[0] in ONE_BIT else "save")


class FusedSequential(Patched):
    """Looks for blocks on every call, so it stays right when children are replaced or given hooks."""

    def forward(self, input: Any) -> Any:
        layers = list(self._modules.values())
        position = 0
        while position < len(layers):
            layer: Any = layers[position]
            following: Any = layers[position + 1] if position + 1 < len(layers) else None
            if is_block(layer, following):
                input = norm_act_residual(input, None, layer, following)
                position += 2
            else:
                input = layer(input)
                position += 1
        return input


def is_block(first: nn.Module | None, second: nn.Module | None) -> bool:
    return first is not None and second is not None and is_fusable_norm(first) and find_kernel(second) is not None


def keeps_result(module: nn.Module) -> bool:
    forward = forward_of(type(module))
    return forward in _ALWAYS_KEEP_RESULT or (forward in _KEEP_RESULT_IN_PLACE and bool(module.inplace))


def keeps_input(module: nn.Module) -> bool:
    forward = forward_of(type(module))
    return forward in _KEEP_INPUT and not (forward in _HEED_INPLACE and module.inplace)


def would_keep_one_bit(module: nn.Module) -> bool:
    kernel = module_kernel(module)
    return kernel is not None and kernel[0] in ONE_BIT


def runs_children_in_order(module: nn.Module) -> bool:
    kind = type(module)
    return forward_of(kind) is nn.Sequential.forward and getattr(kind, "__iter__", None) is nn.Sequential.__iter__


def swap_class(module: object, mixin: type) -> None:
    stock_class: type = type(module)
    module.__class__ = _patched_class(mixin, stock_class)


def restore(mixin_name: str, stock_class: type) -> nn.Module:
    """Pickles of patched models name this function and the mixins, so those names are a stored format."""
    mixin = {"InplaceSafe": InplaceSafe, "FusedSequential": FusedSequential}[mixin_name]
    return object.__new__(_patched_class(mixin, stock_class))


@functools.cache
def _patched_class(mixin: type, stock_class: type) -> type[nn.Module]:
    name = ("InplaceSafe" if mixin is InplaceSafe else "Fused") + stock_class.__name__
    return type(name, (mixin, stock_class), {"stock_class": stock_class, "mixin": mixin, "__module__": __name__})
