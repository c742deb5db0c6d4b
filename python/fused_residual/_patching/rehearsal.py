"""Runs a model on example inputs and then undoes whatever the run changed."""

import contextlib
import copy
import random
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only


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
        args, kwargs = tree_map_only(Tensor, _fresh_copy, self._inputs)
        return self.model(*args, **kwargs)

    @contextlib.contextmanager
    def leaving_no_trace(self) -> Iterator[None]:
        attributes = [vars(module) for module in self.model.modules()]
        containers = attributes + [
            value for table in attributes for value in table.values() if isinstance(value, dict | list | set)
        ]
        contents = [copy.copy(container) for container in containers]
        tensors = {id(leaf): leaf for leaf in tree_leaves(attributes) if isinstance(leaf, Tensor)}.values()
        values = [tensor.detach().clone() for tensor in tensors]
        gpus = {t.device.index for t in (*tensors, *tree_leaves(self._inputs)) if isinstance(t, Tensor) and t.is_cuda}
        try:
            with torch.random.fork_rng(sorted(gpus)), _fork_other_rngs(), torch.enable_grad():
                yield
        finally:
            for container, content in zip(containers, contents, strict=True):
                container.clear()
                container.extend(content) if isinstance(container, list) else container.update(content)
            for tensor, value in zip(tensors, values, strict=True):
                _restore(tensor, value)


def _fresh_copy(tensor: Tensor) -> Tensor:
    return tensor.clone() if tensor.grad_fn else tensor.detach().clone().requires_grad_(tensor.requires_grad)


def _restore(tensor: Tensor, value: Tensor) -> None:
    """Through `.data`, so that a graph which the caller is holding sees no new version."""
    if tensor.shape != value.shape:
        tensor.data = value
    elif tensor.layout == torch.strided and not tensor.is_meta and 0 not in tensor.stride():
        tensor.data.copy_(value)


@contextlib.contextmanager
def _fork_other_rngs() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        if numpy := sys.modules.get("numpy"):
            stack.callback(numpy.random.set_state, numpy.random.get_state())
        yield
