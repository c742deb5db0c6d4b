"""Where in the program a call was made."""

import enum
import functools
import os
import sys
import sysconfig
import weakref
from pathlib import PurePath
from types import FrameType
from typing import NamedTuple

import torch

_TORCH = PurePath(torch.__file__).parent
_PACKAGE = PurePath(__file__).parent.parent
_PLUMBING = {
    _TORCH / name for name in ("overrides.py", "_tensor.py", "_ops.py", "_jit_internal.py", "autograd/function.py")
}
_INTERPRETER = (sysconfig.get_path("stdlib"), sysconfig.get_path("scripts"))
_GENERATED = ("<frozen ", "<eval_with_key>", f"{os.sep}torchinductor_")
_DETOUR = torch.overrides.handle_torch_function.__code__
_MODULE_CALL = torch.nn.Module._call_impl.__code__


class Owner(enum.Enum):
    USER = enum.auto()
    LIBRARY = enum.auto()
    TORCH = enum.auto()
    HIDDEN = enum.auto()


_OWNERS = Owner.USER, Owner.LIBRARY, Owner.TORCH  # looking up an enum member is slow


class Place(NamedTuple):
    file: str
    line: int

    def __str__(self) -> str:
        return f"{os.path.basename(self.file)}:{self.line}"


class Site(NamedTuple):
    stack: tuple[Place, ...]  # the user's frames, innermost first
    library: Place | None  # the line of an installed package that the user's innermost line led to
    module: weakref.ref[torch.nn.Module] | None  # the innermost module that was running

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


def site_of(frame: FrameType | None) -> Site:
    stack: list[Place] = []
    in_library = in_torch = module = callee = None
    user, library, torch_itself = _OWNERS
    while frame is not None:
        code = frame.f_code
        owner = owner_of(code.co_filename)
        if owner is user:
            stack.append(Place(code.co_filename, frame.f_lineno))
        elif owner is torch_itself:
            if code is _MODULE_CALL:
                module = module or weakref.ref(frame.f_locals["self"])
            elif in_torch is None and not stack and callee is not _DETOUR:
                in_torch = Place(code.co_filename, frame.f_lineno)
        elif owner is library and in_library is None and not stack:
            in_library = Place(code.co_filename, frame.f_lineno)
        frame, callee = frame.f_back, code
    return Site(tuple(stack), in_library or in_torch, module)


def current_site() -> Site:
    return site_of(sys._getframe(1))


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
