"""Compares each saved tensor, as backward is about to use it, with what it held when it was saved."""

import dataclasses
import functools
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch._C import DisableTorchFunction, _current_autograd_node
from torch._C._autograd import _get_current_graph_task_keep_graph
from torch.utils._pytree import tree_leaves

from .graph import is_opaque, made_by, saved_in, saved_slots
from .line_watch import LineWatch
from .overwrites import PACKED, SCRIPTED, Saved
from .records import Call, History, Node, Write, is_weight, known_history, tick
from .sites import NOWHERE, current_site
from .snapshots import Region, Snapshot, Snapshots

Hook = Callable[[Any], Any]

_TORCH_OPS = (torch._ops.OpOverload, torch._ops.OpOverloadPacket)
_EXPOSE_MEMORY = ("numpy", "__array__", "__dlpack__", "data_ptr", "storage", "untyped_storage")
_KEEP_THEIR_RESULT = ("relu", "leaky_relu", "elu", "selu", "celu", "tanh", "sigmoid", "exp", "sqrt")
_CONVOLUTION_NEEDS = {"weight": 0, "input": 1}  # each is read only for the gradient of the other


class Change(NamedTuple):
    saved: Saved
    write: Write | None
    keeper: str  # "node", "ctx", "hooks" or "recompute"


@dataclasses.dataclass
class Prior:
    """What was true of a call's inputs before it ran."""

    may_hide_writes: bool
    statistics: list[tuple[Region, int | None]]
    pins: list[object]


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.just_packed: list[Snapshot] = []


class Inspector:
    def __init__(self) -> None:
        self._watched: weakref.WeakKeyDictionary[History, Snapshots] = weakref.WeakKeyDictionary()
        self._lines = LineWatch()
        self._thread = _ThreadState()
        self._changes: dict[object, Change] = {}
        self._reported: set[object] = set()
        self._open = True

    def close(self) -> None:
        self._open = False
        self._lines.stop()

    def take_changes(self) -> list[Change]:
        """The changes met since the last call, each pair of lines once in a run."""
        changes, self._changes = self._changes, {}
        explained = any(change.write for change in changes.values())
        # One bad input makes everything that a checkpoint recomputes differ; name the cause, or else one symptom.
        symptoms = [key for key, change in changes.items() if change.keeper == "recompute" and not change.write]
        for key in symptoms if explained else symptoms[:-1]:
            del changes[key]
        fresh = [change for key, change in changes.items() if key not in self._reported]
        self._reported.update(changes)
        return fresh

    def before_call(self, func: object, op: str, inputs: list[torch.Tensor]) -> Prior | None:
        self._thread.just_packed.clear()
        if op in _EXPOSE_MEMORY:
            for snapshot in self._snapshots_of(inputs):
                self._lines.add(snapshot)
        is_extension = isinstance(func, _TORCH_OPS)
        may_hide_writes = is_extension or _may_hide_writes(func, op)
        if may_hide_writes:
            for snapshot in self._snapshots_of(inputs):
                snapshot.blame(None)
                if op == "__set__":  # of `.data`, which swaps the memory rather than writing to it
                    snapshot.saved.history.add(Write(tick(), current_site(), op))
        elif not (torch.is_grad_enabled() and any(tensor.requires_grad for tensor in inputs)):
            return None
        candidates = [Region.of(t) for t in inputs if t.dim() == 1 and not t.requires_grad] if "norm" in op else []
        # A leaf's gradient accumulator also refers to it, so it has to exist before the count is taken.
        learners = [t for t in inputs if t.requires_grad and t.is_leaf and Region.of(t)] if is_extension else []
        pins: list[object] = [torch.autograd.graph.get_gradient_edge(t) for t in learners if torch.is_grad_enabled()]
        return Prior(may_hide_writes, [(one, one.checksum()) for one in candidates if one], pins)

    def after_call(
        self,
        prior: Prior,
        call: Call,
        inputs: list[torch.Tensor],
        nodes: list[Node],
        gained: list[tuple[torch.Tensor, int]],
    ) -> None:
        if prior.may_hide_writes:
            for snapshot in self._snapshots_of(inputs):
                snapshot.blame(Write(call.time, call.site, call.op))
        # A norm layer that updates its running statistics saves them too, but its backward does not read them.
        updated = any(region.checksum() != checksum for region, checksum in prior.statistics)
        unread = [region for region, _ in prior.statistics] if updated else []
        for snapshot in self._thread.just_packed:
            snapshot.saved = dataclasses.replace(snapshot.saved, call=call)
            # Some operations save a scratch tensor of their own first and fill it afterwards.
            fills_later = updated or call.op.startswith("rrelu")
            if snapshot.region in unread or (fills_later and snapshot.differs_from(snapshot.region)):
                snapshot.checksum = None
        self._thread.just_packed.clear()
        for node in dict.fromkeys(inner for last in nodes for inner in made_by(call, last)):
            if is_opaque(node):
                # The node does not show what it saved, but an input that it saved has gained an owner.
                kept = [t for t, count in gained if count > (t.requires_grad and t.is_leaf and not prior.pins)]
                kept += inputs[:1] if call.op.removesuffix("_") in _KEEP_THEIR_RESULT else []
                self._guard(node, call, [(None, "node", t) for t in kept if Region.of(t) not in unread])
            else:
                self._guard(
                    node, call, [one for one in _kept_by(node) if not unread or Region.of(one[2]) not in unread]
                )

    def after_write(self, history: History, write: Write) -> None:
        for snapshot in self._watched.get(history, ()):
            snapshot.blame(write)
            if snapshot.changed:
                self._retire(snapshot)

    def inside_function(self, ctx: Node, call: Call, inputs: list[torch.Tensor]) -> None:
        """A reentrant checkpoint saves no weights, yet its backward reads those that its forward did."""
        if call.op == "CheckpointFunction":
            self._guard(ctx, call, [(None, "recompute", tensor) for tensor in inputs if is_weight(tensor)])

    def after_function(self, ctx: Node, call: Call) -> None:
        self._guard(ctx, call, list(_kept_by(ctx)))

    def wrap_hooks(self, pack: Hook, unpack: Hook) -> tuple[Hook, Hook]:
        """Saved-tensor hooks that do the same, and compare what comes out with what went in."""
        if isinstance(pack, torch.nn.Module):  # the compiler inlines hooks that are graphs
            return pack, unpack
        recomputes = getattr(pack, "__module__", None) == "torch.utils.checkpoint"

        def checked_pack(tensor: torch.Tensor) -> tuple[Any, Snapshot | None, bool]:
            with DisableTorchFunction():
                call = Call(tick(), current_site(), PACKED, 0)
                is_output = tensor.grad_fn is not None and tensor.grad_fn._sequence_nr() == _newest_sequence_number()
                snapshot = self._snapshot(tensor, call, "hooks", is_output=is_output)
                self._thread.just_packed += [snapshot] if snapshot else []
                # Workspaces are partly uninitialised, so only what carries a gradient has to come out the same again.
                repeatable = recomputes and tensor.requires_grad and tensor.is_cpu
            return pack(tensor), snapshot, repeatable

        def checked_unpack(packed: tuple[Any, Snapshot | None, bool]) -> Any:
            inner, snapshot, repeatable = packed
            tensor = unpack(inner)
            if snapshot and snapshot.checksum is not None and self._open:
                with DisableTorchFunction():
                    self._check_unpacked(snapshot, Region.of(tensor), recomputes=recomputes, repeatable=repeatable)
            return tensor

        return checked_pack, checked_unpack

    def _check_unpacked(self, snapshot: Snapshot, region: Region | None, *, recomputes: bool, repeatable: bool) -> None:
        if region is None:
            return
        # Other hooks may compress, so a copy that differs proves nothing; nor need a GPU repeat itself bit for bit.
        if region.storage() is snapshot.region.storage() or (recomputes and snapshot.culprit):
            self._check(snapshot, region)
        elif repeatable:
            snapshot.keeper = "recompute"
            self._check(snapshot, region)

    def _guard(self, node: Node, call: Call, kept: list[tuple[str | None, str, torch.Tensor]]) -> None:
        snapshots = [
            (key, snapshot)
            for key, keeper, tensor in kept
            if (snapshot := self._snapshot(tensor, call, keeper, is_output=(key or "").startswith("result")))
        ]
        if snapshots:
            node.register_prehook(functools.partial(self._before_node, snapshots))

    def _before_node(self, snapshots: list[tuple[str | None, Snapshot]], _: object) -> None:
        if not self._open:
            return
        with DisableTorchFunction():
            # Asked anew, since an assignment to `.data` gives the saved tensor other memory.
            now = {key: tensor for key, _, tensor in _kept_by(_current_autograd_node())}
            for key, snapshot in snapshots:
                self._check(snapshot, snapshot.region if key is None else Region.of(now.get(key)))

    def _check(self, snapshot: Snapshot, region: Region | None) -> None:
        if snapshot.differs_from(region):
            saved, write = snapshot.saved, snapshot.culprit
            if not snapshot.changed:
                write = next((w for w in saved.history.since(saved.call.time) if w.op == "__set__"), None)
            key = saved.call.site.place, (write.site if write else NOWHERE).place
            self._changes.setdefault(key, Change(saved, write, snapshot.keeper))
        if not _get_current_graph_task_keep_graph():
            self._retire(snapshot)

    def _snapshot(self, tensor: torch.Tensor, call: Call, keeper: str, *, is_output: bool) -> Snapshot | None:
        if not self._open or (region := Region.of(tensor)) is None:
            return None
        if region.dtype is torch.uint8 and len(region.shape) == 1:  # a workspace, in which backward itself scribbles
            return None
        snapshot = Snapshot(tensor, region, call, keeper, is_output=is_output)
        self._watched.setdefault(snapshot.saved.history, Snapshots()).add(snapshot)
        if region.is_shared_with_numpy():
            self._lines.add(snapshot)
        return snapshot

    def _snapshots_of(self, tensors: list[torch.Tensor]) -> list[Snapshot]:
        return [one for t in tensors if (history := known_history(t)) for one in self._watched.get(history, ())]

    def _retire(self, snapshot: Snapshot) -> None:
        self._watched[snapshot.saved.history].discard(snapshot)
        self._lines.discard(snapshot)


def _may_hide_writes(func: object, op: str) -> bool:
    """Whether the call may write without moving a version: statistics, fused optimizers, collectives and the like."""
    is_collective = (getattr(func, "__module__", None) or "").startswith("torch.distributed")
    return is_collective or "norm" in op or "fused" in op or op in ("__set__", SCRIPTED)


def _newest_sequence_number() -> int:
    return torch._C._autograd._get_sequence_nr() - 1


def _kept_by(node: Node) -> Iterator[tuple[str, str, torch.Tensor]]:
    """A key, the way it is kept, and the tensor, for each tensor that the node's backward will read."""
    is_convolution = type(node).__name__ == "ConvolutionBackward0"
    for slot in saved_slots(node):
        if is_convolution and slot in _CONVOLUTION_NEEDS and node.next_functions[_CONVOLUTION_NEEDS[slot]][0] is None:
            continue
        try:
            tensors = saved_in(node, slot)
        except RuntimeError:  # already freed, which torch is about to say
            continue
        yield from ((f"{slot}[{index}]", "node", tensor) for index, tensor in enumerate(tensors))
    for name, value in getattr(node, "__dict__", {}).items():
        tensors = [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]
        yield from ((f"ctx.{name}[{index}]", "ctx", tensor) for index, tensor in enumerate(tensors))
