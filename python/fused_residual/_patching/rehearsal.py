"""Runs a model on copies of the example inputs."""

import contextlib
import copy
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map

from .undoing import undoing_changes


class Rehearsal:
    def __init__(self, model: nn.Module, example_inputs: Any) -> None:
        if any(map(nn.parameter.is_lazy, (*model.parameters(), *model.buffers()))):
            raise ValueError("the model has lazy modules that are not initialised yet; run it once before patching it")
        self.model = model
        if isinstance(example_inputs, Mapping):
            self._inputs: tuple[tuple[Any, ...], dict[str, Any]] = ((), dict(example_inputs))
        else:
            self._inputs = (
                tuple(example_inputs) if isinstance(example_inputs, tuple | list) else (example_inputs,),
                {},
            )

    def forward(self) -> Any:
        # An input may refer to the model, which is not copied.
        copies: dict[int, Any] = {id(module): module for module in self.model.modules()}
        with _CopyingWithHistory():
            args, kwargs = tree_map(lambda value: _copy_if_possible(value, copies), self._inputs)
        return self.model(*args, **kwargs)

    @contextlib.contextmanager
    def leaving_no_trace(self) -> Iterator[None]:
        # Compiled code would hide its lines and keep our hooks. Nothing is compiled before Dynamo's slow import.
        eagerly = torch.compiler.set_stance if "torch._dynamo" in sys.modules else contextlib.nullcontext
        with (
            torch.inference_mode(False),
            torch.enable_grad(),
            eagerly("force_eager"),
            undoing_changes(self.model, tree_leaves(self._inputs)),
        ):
            yield


def _copy_if_possible(value: object, copies: dict[int, Any]) -> object:
    try:
        return copy.deepcopy(value, copies)
    except Exception:  # it holds a file, a lock or the like, each with an error of its own
        if isinstance(value, Tensor):
            raise
        copies[id(value)] = value
        return value


class _CopyingWithHistory(TorchFunctionMode):
    """Lets deepcopy take a tensor that is not a leaf. The copy is no leaf either, so the model may overwrite it."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not Tensor.__deepcopy__:
            return func(*args, **(kwargs or {}))
        tensor = args[0]
        return tensor.clone() if tensor.grad_fn else tensor.detach().clone().requires_grad_(tensor.requires_grad)
