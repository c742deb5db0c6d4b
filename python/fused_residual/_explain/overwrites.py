"""Finds the nodes of a graph that can no longer run, and the writes that are to blame."""

import ast
import dataclasses
import re
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import torch

from .graph import Graph, is_opaque, raw_saved, saved_in, saved_slots
from .records import FREED_BY, Call, History, Node, Write, history_of

OVERWRITTEN = "modified by an inplace operation"
FREED = "backward through the graph a second time"
SCRIPTED = "TorchScript"  # stand-ins for the name of an operation
PACKED = "packed"
DECLARED = "declared"
BROADCAST = "broadcast"

_DETAILS = re.compile(r"(?:(\[[\d, ]*\])\])?(?:, which .*,)? is at version (\d+); expected version (\d+)")


class Mismatch(NamedTuple):
    """What torch's message says of the tensor."""

    shape: tuple[int, ...] | None
    version: int
    expected: int

    @classmethod
    def parse(cls, message: str) -> "Mismatch | None":
        match = _DETAILS.search(message)
        if match is None:
            return None
        return cls(tuple(ast.literal_eval(match[1])) if match[1] else None, int(match[2]), int(match[3]))


@dataclasses.dataclass(frozen=True)
class Saved:
    """A tensor that a call kept for backward."""

    call: Call
    history: History
    shape: tuple[int, ...] | None
    is_output: bool = False
    offset: int = 0  # tells apart the parameters that share one flat storage


class Overwrite(NamedTuple):
    node: Node
    saved: Saved
    mismatch: Mismatch
    write: Write | None


def overwrites_in(graph: Graph) -> Iterator[Overwrite]:
    """Every saved tensor that fails torch's version check, in the order in which backward would meet them."""
    for node in graph.in_running_order():
        call = graph.call(node)
        for saved, mismatch in _opaque_damage(node, call) if is_opaque(node) else _visible_damage(node, call):
            yield Overwrite(node, saved, mismatch, _culprit(saved, mismatch))


def checkpoint_input(graph: Graph, checkpoints: Iterable[Call], mismatch: Mismatch) -> Overwrite | None:
    """The overwritten input of a non-reentrant checkpoint, which keeps its inputs outside the graph."""
    for call in sorted(checkpoints, key=lambda call: -call.time):
        inside = [node for node in graph.nodes if graph.call(node).time > call.time]
        saved = _likeliest_operand(call, mismatch)
        if inside and saved and (write := _culprit(saved, mismatch)) and write.old_version == mismatch.expected:
            return Overwrite(min(inside, key=lambda node: graph.call(node).time), saved, mismatch, write)
    return None


def first_freed(graph: Graph) -> Node | None:
    """The first node to need tensors that an earlier backward freed."""
    for node in graph.in_running_order():
        if FREED_BY in node.metadata:
            errors = [_probe(node)] if is_opaque(node) else [_unpack(node, slot) for slot in saved_slots(node)]
            if any(FREED in error for error in errors):
                return node
    return None


def _visible_damage(node: Node, call: Call) -> Iterator[tuple[Saved, Mismatch]]:
    for slot in saved_slots(node):
        if mismatch := Mismatch.parse(_unpack(node, slot)):
            tensors = [tensor for tensor in saved_in(node, slot) if tensor._version == mismatch.version]
            tensor = max(tensors, key=lambda tensor: not tensor.is_nested and tensor.shape == mismatch.shape)
            offset = int(tensor.storage_offset()) if tensor.layout is torch.strided else 0
            yield Saved(call, history_of(tensor), mismatch.shape, slot.startswith("result"), offset), mismatch


def _opaque_damage(node: Node, call: Call) -> Iterator[tuple[Saved, Mismatch]]:
    suspects = any(operand.history.since(call.time) for operand in call.operands)
    if (suspects or not call.operands) and (mismatch := Mismatch.parse(_probe(node))):
        yield _likeliest_operand(call, mismatch) or Saved(call, History(), mismatch.shape), mismatch


def _likeliest_operand(call: Call, mismatch: Mismatch) -> Saved | None:
    histories = ((operand, operand.history.since(call.time)) for operand in call.operands)
    fits = {
        operand: (
            writes[-1].new_version == mismatch.version,
            any(write.old_version == mismatch.expected for write in writes),
            operand.shape == mismatch.shape,
            operand.owners_gained,
            # An output was saved after the call's own write to it, and an input before.
            operand.is_output != (writes[0].time == call.time and writes[0].new_version > mismatch.expected),
        )
        for operand, writes in histories
        if any(write.new_version == mismatch.version for write in writes)
    }
    operand = max(fits, key=fits.__getitem__, default=None)
    return Saved(call, operand.history, mismatch.shape, operand.is_output) if operand else None


def _culprit(saved: Saved, mismatch: Mismatch) -> Write | None:
    writes = [write for write in saved.history.since(saved.call.time) if write.new_version > mismatch.expected]
    if saved.call.op == SCRIPTED and saved.is_output and not (writes and writes[0].old_version <= mismatch.expected):
        # The tensor was born inside the scripted call and had changed before Python could touch it.
        return Write(saved.call.time, saved.call.site, SCRIPTED, in_graph=True)
    return writes[0] if writes else None


def _unpack(node: Node, slot: str) -> str:
    """Torch's complaint about a slot, if any. Packed tensors are left alone: unpacking them can rerun a forward."""

    def unpack() -> None:
        if all(one.unpack_hook is None for one in raw_saved(node, slot)):
            getattr(node, "saved_tensors" if hasattr(type(node), "saved_tensors") else f"_saved_{slot}")

    return _complaint(unpack)


def _probe(node: Node) -> str:
    """Torch's complaint about an opaque node, if any, found by giving that node alone a gradient of zeros."""
    with torch.no_grad():
        return _complaint(
            lambda: node(*(torch.zeros(one.shape, dtype=one.dtype, device=one.device) for one in node._input_metadata))
        )


def _complaint(action: Callable[[], object]) -> str:
    try:
        action()
    except RuntimeError as error:
        return str(error)
    return ""
