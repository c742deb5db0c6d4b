"""Puts back whatever running a model changes: its attributes, its tensors and the random state."""

import builtins
import contextlib
import itertools
import operator
import random
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

_MUTABLE = (dict, list, set, deque)
_DICTS = (dict, getattr(builtins, "frozendict", dict))  # from Python 3.15
_PLAIN = {str, int, float}  # a vocabulary has millions


@contextlib.contextmanager
def undoing_changes(model: nn.Module, inputs: Iterable[object]) -> Iterator[None]:
    """`inputs` tell which other GPUs' random state is at stake."""
    _reshard(model)
    held = _within(map(vars, model.modules()))
    leaves = [value for value in held if isinstance(value, Tensor) and value.is_leaf]
    held += [leaf.grad for leaf in leaves]
    gpus = {value.device.index for value in (*held, *inputs) if isinstance(value, Tensor) and value.is_cuda}
    with contextlib.ExitStack() as undo:
        for value in held:
            if isinstance(value, Tensor):
                undo.callback(_restore_tensor, value, value.detach().clone())
            elif isinstance(value, torch.Generator):
                undo.callback(value.set_state, value.get_state())
            elif isinstance(value, _MUTABLE):
                undo.callback(_restore_container, value, _contents(value))
        for leaf in leaves:
            undo.callback(_restore_gradient, leaf, leaf.grad)
        undo.enter_context(torch.random.fork_rng(sorted(gpus)))
        undo.callback(random.setstate, random.getstate())
        if numpy := sys.modules.get("numpy"):
            undo.callback(numpy.random.set_state, numpy.random.get_state())
        undo.callback(_reshard, model)
        yield


def _reshard(model: nn.Module) -> None:
    """FSDP leaves parameters gathered after a forward, and would not notice the shards being put back."""
    if fsdp := sys.modules.get("torch.distributed.fsdp"):
        for module in model.modules():
            if isinstance(module, fsdp.FSDPModule):
                module.reshard()


def _within(roots: Iterable[object]) -> list[Any]:
    """The roots and the objects that containers lead to from them, each once."""
    found: dict[int, object] = {}
    pending = list(roots)
    while pending:
        value = pending.pop()
        if id(value) not in found:
            found[id(value)] = value
            if isinstance(value, (*_MUTABLE, *_DICTS, tuple)):
                pending += [part for part in _contents(value) if type(part) not in _PLAIN]
    return list(found.values())


def _contents(container: Any) -> list[object]:
    """A dict's keys and values take turns."""
    return list(itertools.chain.from_iterable(container.items()) if isinstance(container, _DICTS) else container)


def _restore_container(container: Any, contents: list[object]) -> None:
    now = _contents(container)
    # What has not changed is left alone, since it may be frozen, as a model's configuration often is.
    if len(now) == len(contents) and all(map(operator.is_, now, contents)):
        return
    container.clear()
    if isinstance(container, dict):
        container.update(dict(zip(contents[::2], contents[1::2], strict=True)))
    else:
        container.update(contents) if isinstance(container, set) else container.extend(contents)


def _restore_tensor(tensor: Tensor, value: Tensor) -> None:
    """Through `.data`, so that a graph which the caller is holding sees no new version."""
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_meta:
        return
    if (tensor.shape, tensor.dtype, tensor.device) != (value.shape, value.dtype, value.device):
        tensor.data = value
    elif 0 not in tensor.stride() and not (type(value) is Tensor and tensor.equal(value)):  # it may be read-only
        tensor.data.copy_(value)


def _restore_gradient(leaf: Tensor, gradient: Tensor | None) -> None:
    if leaf.grad is not gradient:
        leaf.grad = gradient
