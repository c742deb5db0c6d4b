"""What is remembered about a running program.

No record refers to a tensor. Each hangs on a graph node or a storage and dies with it, which bounds the memory.
"""

import collections
import dataclasses
import itertools
import weakref
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch._C._functorch import get_unwrapped, is_functorch_wrapped_tensor

from .sites import Site

Node = Any  # autograd's node classes share no base class that declares their attributes

CALL = "fused_residual.call"  # keys in Node.metadata
FREED_BY = "fused_residual.freed_by"
_WRITES_KEPT = 16

tick = itertools.count().__next__


class Write(NamedTuple):
    time: int
    site: Site
    op: str
    old_version: int = -1
    new_version: int = -1
    to_weight: bool = False  # a parameter, or another leaf that learns
    in_graph: bool = False  # the operation also added to the autograd graph
    through_view: bool = False
    keyword: str | None = None  # "inplace" or "out", where that argument asked for the write


class History:
    """The first and the latest writes to one storage, through any of its tensors."""

    __slots__ = ("__weakref__", "_first", "_latest")

    def __init__(self) -> None:
        self._first: Write | None = None
        self._latest: collections.deque[Write] = collections.deque(maxlen=_WRITES_KEPT)

    def add(self, write: Write) -> None:
        if self._first is None:
            self._first = write
        else:
            self._latest.append(write)

    def since(self, time: int) -> list[Write]:
        return [write for write in (self._first, *self._latest) if write and write.time >= time]


class Operand(NamedTuple):
    history: History
    shape: tuple[int, ...]
    is_output: bool
    owners_gained: int = 0  # an input that the node saved has gained one


@dataclasses.dataclass(slots=True, eq=False)
class Call:
    """An operation that made graph nodes."""

    time: int
    site: Site
    op: str
    backwards_before: int
    sequence_numbers: range = range(0)
    operands: tuple[Operand, ...] = ()  # only for nodes that do not show what they saved


_histories: weakref.WeakKeyDictionary[torch.UntypedStorage, History] = weakref.WeakKeyDictionary()


def storage_of(tensor: torch.Tensor) -> torch.UntypedStorage | None:
    try:
        return tensor.untyped_storage()
    except RuntimeError:  # what has no storage may wrap a tensor that has
        if is_functorch_wrapped_tensor(tensor):
            return storage_of(get_unwrapped(tensor))
        return storage_of(tensor._values()) if tensor.is_sparse else None


def known_history(tensor: torch.Tensor) -> History | None:
    storage = storage_of(tensor)
    return None if storage is None else _histories.get(storage)


def history_of(tensor: torch.Tensor) -> History:
    storage = storage_of(tensor)
    if storage is None:
        return History()
    return _histories.get(storage) or _histories.setdefault(storage, History())


def forget_histories() -> None:
    _histories.clear()


def base_of(tensor: torch.Tensor) -> torch.Tensor:
    base = tensor._base
    return tensor if base is None else base


def is_weight(tensor: torch.Tensor) -> bool:
    base = base_of(tensor)
    return (base.requires_grad and base.is_leaf) or issubclass(type(base), torch.nn.Parameter)


def tensors_in(values: Iterable[object]) -> list[torch.Tensor]:
    """The tensors among the values, and in lists and tuples of them."""
    found = []
    for value in values:
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif isinstance(value, (list, tuple)) and value and not isinstance(value[0], (int, float)):
            found += [item for item in value if isinstance(item, torch.Tensor)]
    return found
