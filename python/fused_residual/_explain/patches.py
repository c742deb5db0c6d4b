"""Hooks for what a torch function mode does not see. They are in place only while `explain` is."""

import contextlib
import inspect
import itertools
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from types import ModuleType
from typing import Any

import torch
from torch._C import DisableTorchFunction
from torch._C._dynamo import eval_frame
from torch._guards import TracingContext
from torch.autograd.function import BackwardCFunction, FunctionCtx
from torch.compiler import is_compiling
from torch.overrides import _get_current_function_mode, _pop_mode_temporarily
from torch.utils import checkpoint

from .overwrites import BROADCAST, SCRIPTED
from .records import Write, history_of, tensors_in
from .tracker import Tracker

# Newer versions of torch add `_impl` to the name.
_CHECKPOINT_BODY = max(name for name in vars(checkpoint) if name.startswith("_checkpoint_without_reentrant_generator"))
_FAST_PATH_MODULES = (torch.nn.MultiheadAttention, torch.nn.TransformerEncoderLayer, torch.nn.TransformerEncoder)
_OPTIMIZERS = [kind for kind in vars(torch.optim).values() if isinstance(kind, type)]


def keep_from_compiler(function: Callable[..., Any]) -> None:
    """Stops torch.compile from compiling the function and its callees when they run between two compiled graphs."""
    skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(function.__code__, eval_frame._FrameExecStrategy(skip, skip))


@contextlib.contextmanager
def wrapped(owner: Any, name: str, around: Callable[..., Any]) -> Iterator[None]:
    """Sends calls of `owner.name` to `around`, with the original as the first argument."""
    original, own = getattr(owner, name), vars(owner).get(name)

    def replacement(*args: Any, **kwargs: Any) -> Any:
        if is_compiling() or TracingContext.try_get():  # in torch 2.11 only the latter covers the backend
            return original(*args, **kwargs)
        return around(original, *args, **kwargs)

    keep_from_compiler(replacement)
    setattr(owner, name, replacement)
    try:
        yield
    finally:
        if own is None:
            delattr(owner, name)
        else:
            setattr(owner, name, own)


def install(tracker: Tracker, around_backward: Callable[..., Any], undo: contextlib.ExitStack) -> None:
    def start_function(_: Any, ctx: Any) -> None:
        tracker.start_function(ctx)

    def mark_dirty(original: Any, ctx: Any, /, *tensors: Any) -> Any:
        tracker.declare_write(tensors)
        return original(ctx, *tensors)

    def increment_version(original: Any, tensors: Iterable[torch.Tensor]) -> None:
        tensors = list(tensors)
        tracker.declare_write(tensors)
        original(tensors)

    def start_checkpoint(original: Any, /, *args: Any, **kwargs: Any) -> Any:
        tracker.start_checkpoint(args)
        return original(*args, **kwargs)

    def broadcast_buffers(original: Any, /, *args: Any, **kwargs: Any) -> Any:
        return tracker.observe(original, BROADCAST, args, kwargs)

    def call_script(original: Any, /, *args: Any, **kwargs: Any) -> Any:
        return tracker.observe(original, SCRIPTED, args, kwargs)

    def call_attention(original: Any, module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        # Any mode turns these modules' inference path off, and the other path gives other numbers.
        if not _is_innermost(tracker) or _builds_graph(module, *args, *kwargs.values()):
            return original(module, *args, **kwargs)
        with _pop_mode_temporarily():
            return tracker.observe(original, type(module).__name__, (module, *args), kwargs)

    def update_weights(original: Any, weights: list[torch.Tensor], /, *args: Any, **kwargs: Any) -> Any:
        # An optimizer makes most of a step's calls. Once its writing line is known, one look at the weights will do.
        is_plain = _is_innermost(tracker) and not tracker.inspector and not torch.is_grad_enabled()
        if not (is_plain and weights and (earlier := _earlier_update(weights[0], original.__module__))):
            return original(weights, *args, **kwargs)
        with _pop_mode_temporarily():
            return tracker.observe(
                lambda weights: original(weights, *args, **kwargs), earlier.op, (weights,), {}, earlier.site.library
            )

    def unobserved(original: Any, /, *args: Any, **kwargs: Any) -> Any:
        # For code that looks at every parameter and overwrites nothing.
        with _pop_mode_temporarily() if _is_innermost(tracker) else contextlib.nullcontext():
            return original(*args, **kwargs)

    def zero_grad(original: Any, optimizer: torch.optim.Optimizer, /, set_to_none: bool = True) -> Any:
        return unobserved(original, optimizer) if set_to_none else original(optimizer, set_to_none)

    def run_thread(original: Any, thread: threading.Thread) -> None:
        with tracker.on_this_thread():
            original(thread)

    keep_from_compiler(Tracker.__torch_function__)
    hooks: list[tuple[Any, str, Callable[..., Any]]] = [
        (torch.autograd, "_engine_run_backward", around_backward),
        (BackwardCFunction, "__init__", start_function),
        (FunctionCtx, "mark_dirty", mark_dirty),
        (torch._C, "_increment_version", increment_version),
        (checkpoint, _CHECKPOINT_BODY, start_checkpoint),
        (torch._C.ScriptFunction, "__call__", call_script),
        (torch._C.ScriptMethod, "__call__", call_script),
        (torch.optim.Optimizer, "zero_grad", zero_grad),
        (threading.Thread, "_bootstrap_inner", run_thread),
        *((module, "__call__", call_attention) for module in _FAST_PATH_MODULES),
        *((module, name, update_weights) for module, name in _optimizer_functions()),
        *((kind, "_init_group", unobserved) for kind in _OPTIMIZERS if "_init_group" in vars(kind)),
    ]
    if torch.distributed.is_available():
        hooks.append((torch.distributed, "_broadcast_coalesced", broadcast_buffers))
    for hook in hooks:
        undo.enter_context(wrapped(*hook))


def _is_innermost(tracker: Tracker) -> bool:
    return _get_current_function_mode() is tracker


def _optimizer_functions() -> list[tuple[ModuleType, str]]:
    """`adam` in torch.optim.adam, and so on: the part of `step` that does the arithmetic."""
    modules = {sys.modules[kind.__module__] for kind in _OPTIMIZERS}
    names = ((module, module.__name__.rpartition(".")[2]) for module in modules)
    return [(module, name) for module, name in names if inspect.isfunction(vars(module).get(name))]


def _earlier_update(weight: torch.Tensor, module: str) -> Write | None:
    with DisableTorchFunction():
        writes = reversed(history_of(weight).since(0))
    return next((w for w in writes if w.site.library and w.site.library.file == sys.modules[module].__file__), None)


def _builds_graph(module: torch.nn.Module, *arguments: object) -> bool:
    tensors = itertools.chain(module.parameters(), tensors_in(arguments))
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
