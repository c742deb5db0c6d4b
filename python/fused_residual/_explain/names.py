"""Names for tensors and modules, looked up only when there is something to report."""

import collections
import gc
import inspect
import traceback
from collections.abc import Iterator
from types import FrameType
from typing import Any, Literal, NamedTuple

import torch
from torch.nn import Module

from .overwrites import PACKED, SCRIPTED, Saved
from .records import History, known_history, tensors_in
from .sites import Owner, Site, owner_of

_NAMES_SHOWN = 4
_OPERATIONS = {
    "": "an operation that was not seen",
    SCRIPTED: "an operation in TorchScript",
    PACKED: "an operation under saved-tensor hooks",
}


class Named(NamedTuple):
    role: Literal["parameter", "buffer", "attribute", "variable"]
    name: str
    tensor: torch.Tensor


class Names:
    def __init__(self) -> None:
        variables = [
            variable
            for frame, _ in traceback.walk_stack(None)
            if owner_of(frame.f_code.co_filename) is Owner.USER
            for variable in _variables(frame)
        ]
        self._modules = _name_modules(variables)
        self._tensors = [named for module, path in self._modules.values() for named in _members(module, path)]
        self._tensors += [Named("variable", n, v) for n, v in variables if issubclass(type(v), torch.Tensor)]
        self._sharing: dict[History | None, list[Named]] = collections.defaultdict(list)
        for named in self._tensors:
            self._sharing[known_history(named.tensor)].append(named)

    def module_at(self, site: Site) -> str | None:
        """The module that was running, such as "`net.2` (ReLU)"."""
        module = site.module() if site.module else None
        if module is None:
            return None
        kind = type(module).__name__
        path = self._modules[id(module)][1] if id(module) in self._modules else kind
        return f"`{path}`" if path == kind else f"`{path}` ({kind})"

    def owner(self, saved: Saved) -> Named | None:
        """The parameter, buffer or attribute that holds the tensor's memory, or else a variable that does."""
        sharing = self._sharing[saved.history]
        members = [named for named in sharing if named.role != "variable" and _covers(named.tensor, saved.offset)]
        members.sort(key=lambda named: named.role == "attribute")
        return members[0] if members else min(sharing, key=lambda named: named.tensor._is_view(), default=None)

    def describe(self, saved: Saved) -> str:
        owner = self.owner(saved)
        if owner and owner.role != "variable":
            return f"{owner.role} `{owner.name}`"
        site, op = saved.call.site, saved.call.op
        module = self.module_at(site)
        # A library's line under the module means that the module as a whole is the operation, as nn.ReLU is.
        user = module if module and site.library else _OPERATIONS.get(op, f"`{op}`")
        text = f"the output of {user}" if saved.is_output else f"a tensor kept by {user}"
        text = f"{text} in {module}" if module and not site.library else text
        return f"`{owner.name}`, {text}" if owner else text

    def list_learners(self, leaves: list[torch.Tensor]) -> str:
        known = {id(named.tensor): named.name for named in reversed(self._tensors)}
        shown = sorted(f"`{known[id(leaf)]}`" for leaf in leaves if id(leaf) in known)[:_NAMES_SHOWN]
        if not shown:
            return "the tensors behind it"
        return ", ".join(shown) + (f" and {len(leaves) - len(shown)} more" if len(leaves) > len(shown) else "")


def _variables(frame: FrameType) -> list[tuple[str, Any]]:
    scope = frame.f_locals
    found = [*scope.items(), *frame.f_globals.items()]
    if frame.f_code.co_flags & inspect.CO_OPTIMIZED and isinstance(scope, dict) and frame.f_trace is None:
        scope.clear()  # before Python 3.13 this is a copy that stays on the frame, and would keep its tensors alive
    return [(name, value) for name, value in found if name.isidentifier() and name[0] != "_" and name != "self"]


def _name_modules(variables: list[tuple[str, Any]]) -> dict[int, tuple[Module, str]]:
    """Every live module with its path from the largest model that has it, by variable name or else by class name."""
    paths: dict[int, tuple[Module, str]] = {}
    everything = ((type(value).__name__, value) for value in gc.get_objects() if issubclass(type(value), Module))
    for candidates in (variables, everything):
        # type() rather than isinstance(), which wakes lazy proxies; a module whose __init__ failed has no _modules
        models = [(name, m) for name, m in candidates if issubclass(type(m), Module) and "_modules" in vars(m)]
        trees = [list(Module.named_modules(model, prefix=name)) for name, model in models]
        for tree in sorted(trees, key=len, reverse=True):
            for path, module in tree:
                paths.setdefault(id(module), (module, path))
    return paths


def _members(module: Module, path: str) -> Iterator[Named]:
    for name, parameter in module._parameters.items():
        if parameter is not None:
            yield Named("parameter", f"{path}.{name}", parameter)
            if parameter.is_leaf and parameter.grad is not None:
                yield Named("variable", f"{path}.{name}.grad", parameter.grad)
    for name, buffer in module._buffers.items():
        if buffer is not None:
            yield Named("buffer", f"{path}.{name}", buffer)
    for name, value in vars(module).items():
        if name not in ("_parameters", "_buffers"):
            for tensor in tensors_in(value.values() if type(value) is dict else [value]):
                yield Named("attribute", f"{path}.{name}", tensor)


def _covers(tensor: torch.Tensor, offset: int) -> bool:
    return tensor.is_sparse or 0 <= offset - int(tensor.storage_offset()) < tensor.numel()
