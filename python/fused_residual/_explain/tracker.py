"""The torch function mode that records which line made each graph node and which line wrote to each storage."""

import collections
import contextlib
import operator
import threading
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch._C import DisableTorchFunction, _is_fwd_grad_enabled
from torch._C._autograd import _get_sequence_nr
from torch.compiler import is_compiling, is_dynamo_compiling
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack

from .deep import Inspector
from .graph import is_opaque
from .overwrites import DECLARED
from .records import CALL, Call, Node, Operand, Write, base_of, history_of, is_weight, tensors_in, tick
from .sites import Place, Site, current_site

_CHECKPOINTS_KEPT = _BACKWARDS_KEPT = 256
_version = operator.attrgetter("_version")
_owners = vars(torch._C.TensorBase)["_use_count"]
_SET_DATA = vars(torch._C.TensorBase)["data"].__set__
# Frequent calls that write nothing and make no node. `backward` has a hook of its own.
_HARMLESS = frozenset(
    {"__get__", "__len__", "dim", "size", "numel", "item", "is_complex", "is_floating_point", "backward"}
    | {
        "_set_grad_enabled",
        "_record_function_enter_new",
        "_record_function_exit",
        "_record_function_exit._RecordFunction",
    }
)


class _OpenFunctions(threading.local):
    """The custom Functions of this thread that have started and whose nodes have no label yet."""

    def __init__(self) -> None:
        self.calls: list[tuple[weakref.ref[Node], Call]] = []


class Tracker(TorchFunctionMode):
    """Costs a few microseconds a call. A dispatch mode would see more, but hides foreach writes and breaks compile."""

    def __init__(self) -> None:
        super().__init__()
        self.recording = False
        self.backwards = 0
        self.backward_sites: collections.deque[Site] = collections.deque(maxlen=_BACKWARDS_KEPT)
        self.last_backward_retained = False
        self.checkpoints: collections.deque[Call] = collections.deque(maxlen=_CHECKPOINTS_KEPT)
        self.inspector: Inspector | None = None
        self._open = _OpenFunctions()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if is_dynamo_compiling():
            return func(*args, **kwargs)
        op = getattr(func, "__name__", "call")
        # Autograd sets a property while it holds a view's lock, and a look at that view would hang.
        if op in _HARMLESS or (op == "__set__" and func != _SET_DATA) or not self.recording or is_compiling():
            return func(*args, **kwargs)
        return self.observe(func, op.partition(".")[0], args, kwargs)  # without the overload's name

    def on_this_thread(self) -> contextlib.AbstractContextManager[object]:
        return contextlib.nullcontext() if self in _get_current_function_mode_stack() else self

    def observe(
        self,
        func: Callable[..., Any],
        op: str,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        library: Place | None = None,
    ) -> Any:
        """Makes the call, and records what it wrote and which nodes it made. `library` is its line, if known."""
        inspector = self.inspector
        # Tensor subclasses and other modes must not see the bookkeeping.
        with DisableTorchFunction():
            inputs = tensors_in((*args, *kwargs.values()) if kwargs else args)
            if self._open.calls:
                self.settle_functions(inputs)
            before = _versions(inputs)
            prior = inspector.before_call(func, op, inputs) if inspector else None
            owners = list(map(_owners, inputs))
        first_number = _get_sequence_nr()
        result = func(*args, **kwargs)
        numbers = range(first_number, _get_sequence_nr())
        with DisableTorchFunction():
            after = _versions(inputs)
            if not numbers and after == before and not prior:
                return result
            time, site = tick(), current_site()
            if library:
                site.library = library
            written = []
            if after != before:
                keyword = "inplace" if kwargs.get("inplace") else "out" if kwargs.get("out") is not None else None
                for tensor, old, new in zip(inputs, before, after, strict=True):
                    if old != new:
                        written.append(tensor)
                        weight, view = is_weight(tensor), tensor._is_view()
                        self._log(tensor, Write(time, site, op, old, new, weight, bool(numbers), view, keyword))
            if not numbers and not prior:
                return result
            call = Call(time, site, op, self.backwards, numbers)
            outputs = [result] if type(result) is torch.Tensor else tensors_in((result,))
            nodes = _label_nodes(call, outputs, written) if numbers else []
            gained = []
            if any(map(is_opaque, nodes)):
                gained = [(tensor, _owners(tensor) - count) for tensor, count in zip(inputs, owners, strict=True)]
                call.operands = _operands(outputs, gained)
            if inspector and prior:
                inspector.after_call(prior, call, inputs, nodes, gained)
        return result

    def start_function(self, ctx: Node) -> None:
        """Notes a custom Function, whose `apply` no mode sees. Its node cannot take a label until it has run."""
        with DisableTorchFunction():
            self.settle_functions([])
        op = type(ctx).__name__.removesuffix("Backward")
        self._open.calls.append((weakref.ref(ctx), Call(tick(), current_site(), op, self.backwards)))

    def settle_functions(self, inputs: list[torch.Tensor]) -> None:
        """Labels the custom Functions that have returned."""
        calls = self._open.calls
        if not _is_fwd_grad_enabled():  # off for as long as a Function's forward runs
            calls[:] = [(reference, call) for reference, call in calls if reference() is not None]
            if calls and self.inspector:
                self.inspector.inside_function(calls[0][0](), calls[0][1], inputs)
            return
        while calls:
            reference, call = calls.pop()
            if (ctx := reference()) is not None:
                ctx.metadata[CALL] = call
                if self.inspector:
                    self.inspector.after_function(ctx, call)

    def start_checkpoint(self, values: Iterable[object]) -> None:
        with DisableTorchFunction():
            operands = _operands([], [(tensor, 0) for tensor in tensors_in(values)])
        self.checkpoints.append(Call(tick(), current_site(), "checkpoint", self.backwards, operands=operands))

    def declare_write(self, values: Iterable[object]) -> None:
        """Records a write that a custom Function or compiled code announces, as its own kernel makes it."""
        with DisableTorchFunction():
            tensors = tensors_in(values)
            for tensor, version in zip(tensors, _versions(tensors), strict=True):
                write = Write(tick(), current_site(), DECLARED, version, version + 1, is_weight(tensor))
                self._log(tensor, write)

    def _log(self, tensor: torch.Tensor, write: Write) -> None:
        history = history_of(tensor)
        history.add(write)
        if self.inspector:
            self.inspector.after_write(history, write)


def _versions(tensors: list[torch.Tensor]) -> list[int]:
    try:
        return list(map(_version, tensors))
    except RuntimeError:  # inference tensors have no version
        return [-1 if tensor.is_inference() else tensor._version for tensor in tensors]


def _label_nodes(call: Call, outputs: list[torch.Tensor], written: list[torch.Tensor]) -> list[Node]:
    """Labels the last nodes that the call made. Those behind them are matched by number when someone asks."""
    nodes = []
    # A write through a view gives the new node to the view's base.
    for tensor in outputs + list(map(base_of, written)):
        try:
            node: Node = tensor.grad_fn
        except RuntimeError:  # a view that autograd refuses; the program hears of it if it goes on to use the view
            continue
        if node is not None and node._sequence_nr() in call.sequence_numbers and CALL not in node.metadata:
            node.metadata[CALL] = call
            nodes.append(node)
    return nodes


def _operands(outputs: list[torch.Tensor], gained: list[tuple[torch.Tensor, int]]) -> tuple[Operand, ...]:
    entries = [(tensor, True, 0) for tensor in outputs] + [(tensor, False, count) for tensor, count in gained]
    return tuple(
        Operand(history_of(t), tuple(t.shape), is_output, count) for t, is_output, count in entries if not t.is_nested
    )
