"""Where in the program a call was made."""

import enum
import functools
import os
import sys
import sysconfig
import weakref
from collections.abc import Callable
from pathlib import PurePath
from types import FrameType
from typing import NamedTuple

import torch
from torch._C._profiler import gather_traceback, symbolize_tracebacks
from torch.nn import Module

_TORCH = PurePath(torch.__file__).parent
_PACKAGE = PurePath(__file__).parent.parent
_PLUMBING = {
    _TORCH / name for name in ("overrides.py", "_tensor.py", "_ops.py", "_jit_internal.py", "autograd/function.py")
}
_INTERPRETER = (sysconfig.get_path("stdlib"), sysconfig.get_path("scripts"))
_GENERATED = ("<frozen ", "<eval_with_key>", f"{os.sep}torchinductor_")
_DETOUR = torch.overrides.handle_torch_function.__name__
_MODULE_CALL = Module._call_impl.__code__


class Owner(enum.Enum):
    USER = enum.auto()
    LIBRARY = enum.auto()
    TORCH = enum.auto()
    HIDDEN = enum.auto()


class Place(NamedTuple):
    file: str
    line: int

    def __str__(self) -> str:
        return f"{os.path.basename(self.file)}:{self.line}"


class Site:
    def __init__(self, stack: tuple[Place, ...], library: Place | None, module: weakref.ref[Module] | None) -> None:
        self.stack = stack  # the user's frames, innermost first
        self.library = library  # the line of an installed package that the user's innermost line led to
        self.module = module  # the innermost module that was running

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Site) and (self.path, self.module) == (other.path, other.module)

    def __hash__(self) -> int:
        return hash(self.path)

    @property
    def place(self) -> Place | None:
        return self.stack[0] if self.stack else self.library

    @property
    def path(self) -> tuple[tuple[Place, ...], Place | None]:
        """Equal for two calls that the same code made, reached the same way."""
        return self.stack, self.library


NOWHERE = Site((), None, None)


@functools.lru_cache(maxsize=4096)
def owner_of(file: str) -> Owner:
    path = PurePath(file)
    if path in _PLUMBING or path.is_relative_to(_PACKAGE) or any(mark in file for mark in _GENERATED):
        return Owner.HIDDEN
    if path.is_relative_to(_TORCH):
        return Owner.TORCH
    if "site-packages" in path.parts or "dist-packages" in path.parts:
        return Owner.LIBRARY
    return Owner.HIDDEN if any(map(path.is_relative_to, _INTERPRETER)) else Owner.USER


class _CapturedSite(Site):
    """Nearly every site dies unread, so its lines are looked up only on demand."""

    def __init__(self) -> None:
        self._traceback = gather_traceback(True, False, False)  # Python's frames alone, without their variables
        frame: FrameType | None = sys._getframe(1)
        while frame is not None and frame.f_code is not _MODULE_CALL:
            frame = frame.f_back
        self.module = None if frame is None else weakref.ref(frame.f_locals["self"])

    @functools.cached_property
    def stack(self) -> tuple[Place, ...]:  # type: ignore[override]
        return tuple(place for place, _ in self._frames() if owner_of(place.file) is Owner.USER)

    @functools.cached_property
    def library(self) -> Place | None:  # type: ignore[override]
        in_torch = callee = None
        for place, function in self._frames():
            owner = owner_of(place.file)
            if owner is Owner.LIBRARY:
                return place
            if owner is Owner.USER:
                break
            if owner is Owner.TORCH and function != _MODULE_CALL.co_name and callee != _DETOUR:
                in_torch = in_torch or place
            callee = function
        return in_torch

    def _frames(self) -> list[tuple[Place, str]]:
        (frames,) = symbolize_tracebacks([self._traceback])
        return [(Place(frame["filename"], int(frame["line"])), frame["name"]) for frame in frames]


current_site: Callable[[], Site] = _CapturedSite


def fork(first: Site, second: Site) -> tuple[Place, Place] | None:
    """The lines at which the two call stacks part, in the innermost function that both are in."""
    return next(((a, b) for a, b in zip(first.stack[::-1], second.stack[::-1], strict=False) if a != b), None)


def within(site: Site, other: Site) -> Site:
    """The site without its module, and without the callers of the innermost function that both are in."""
    stack = site.stack
    for place in other.stack[:0:-1]:
        if len(stack) < 2 or stack[-1] != place:
            break
        stack = stack[:-1]
    return Site(stack, site.library, None)
