"""Yardsticks that move the same bytes as a fused kernel and compute next to nothing."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .results import ADD_FLOOR, COPY_FLOOR
from .timing import Timeable
from .workload import Inputs


class CopyFloor:
    """Memory bandwidth: copies between two buffers that exist already and together are the size of three tensors."""

    def __init__(self, inputs: Inputs) -> None:
        x = inputs.case.operands[0]
        self._source = torch.ones((3 * x.elements + 1) // 2, dtype=x.torch_dtype, device=inputs.device)
        self._target = self._source.clone()
        self._copies = inputs.case.memory_passes // 3

    def prepare(self) -> Sequence[Tensor]:
        return self._target, self._source

    def step(self, arguments: Sequence[Tensor]) -> None:
        for _ in range(self._copies):
            arguments[0].copy_(arguments[1])


class AddFloor:
    """One `torch.add` for forward and one for backward, each into a new tensor."""

    def __init__(self, inputs: Inputs) -> None:
        self._inputs = inputs
        self._gradient = inputs.gradient_like(inputs.sources[0]) if inputs.case.phase == "train" else None

    @torch.no_grad()
    def prepare(self) -> Sequence[Tensor]:
        return self._inputs.refill()

    def step(self, arguments: Sequence[Tensor]) -> None:
        out = torch.add(*arguments)
        if self._gradient is not None:
            torch.add(arguments[0], self._gradient)
        del out  # alive during backward, like a real result


def floors(inputs: Inputs) -> dict[str, Timeable]:
    found: dict[str, Timeable] = {}
    if inputs.case.add_floor:
        found[ADD_FLOOR] = AddFloor(inputs)
    if inputs.case.memory_passes:
        found[COPY_FLOOR] = CopyFloor(inputs)
    return found
