"""Hooks for what a torch function mode does not see. They are in place only while `explain` is."""

import contextlib
import itertools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._C._dynamo import eval_frame
from torch.autograd.function import BackwardCFunction, FunctionCtx
from torch.compiler import is_compiling
from torch.overrides import _get_current_function_mode_stack, _pop_mode_temporarily

from .overwrites import SCRIPTED
from .records import tensors_in
from .tracker import Tracker

_FAST_PATH_MODULES = (torch.nn.MultiheadAttention, torch.nn.TransformerEncoderLayer, torch.nn.TransformerEncoder)


def keep_from_compiler(function: Callable[..., Any]) -> None:
    """Stops torch.compile from compiling the function and its callees when they run between two compiled graphs."""
    skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(function.__code__, eval_frame._FrameExecStrategy(skip, skip))


@contextlib.contextmanager
def wrapped(owner: Any, name: str, around: Callable[..., Any]) -> Iterator[None]:
    """Sends calls of `owner.name` to `around`, with the original as the first argument."""
    original, own = getattr(owner, name), vars(owner).get(name)

    def replacement(*args: Any, **kwargs: Any) -> Any:
        if is_compiling():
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
        tracker.mark_dirty(tensors)
        return original(ctx, *tensors)

    def call_script(original: Any, /, *args: Any, **kwargs: Any) -> Any:
        return tracker.observe(original, SCRIPTED, args, kwargs)

    def call_attention(original: Any, module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        # Any mode turns these modules' inference path off, and the other path gives other numbers.
        if _get_current_function_mode_stack()[-1:] != [tracker] or _builds_graph(module, *args, *kwargs.values()):
            return original(module, *args, **kwargs)
        with _pop_mode_temporarily():
            return tracker.observe(original, type(module).__name__, (module, *args), kwargs)

    def run_thread(original: Any, thread: threading.Thread) -> None:
        with tracker.on_this_thread():
            original(thread)

    keep_from_compiler(Tracker.__torch_function__)
    hooks: list[tuple[Any, str, Callable[..., Any]]] = [
        (torch.autograd, "_engine_run_backward", around_backward),
        (BackwardCFunction, "__init__", start_function),
        (FunctionCtx, "mark_dirty", mark_dirty),
        (torch._C.ScriptFunction, "__call__", call_script),
        (torch._C.ScriptMethod, "__call__", call_script),
        (threading.Thread, "_bootstrap_inner", run_thread),
        *((module, "__call__", call_attention) for module in _FAST_PATH_MODULES),
    ]
    for hook in hooks:
        undo.enter_context(wrapped(*hook))


def _builds_graph(module: torch.nn.Module, *arguments: object) -> bool:
    tensors = itertools.chain(module.parameters(), tensors_in(arguments))
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
