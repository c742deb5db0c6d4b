"""Checks a variant's results against eager PyTorch in float64, so that nothing wrong is ever timed."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from . import BenchError
from .workload import Inputs, Workload, build

STOCK_ERROR_FACTOR = 4
CHUNK_ELEMENTS = 2**18


class Reference:
    def __init__(self, inputs: Inputs) -> None:
        self._case = case = inputs.case
        forward, parameters = build(case.variants[0], inputs.device, torch.float64)
        wide = [source.detach().double().requires_grad_(source.requires_grad) for source in inputs.sources]
        leaves = [tensor for tensor in wide if tensor.requires_grad]
        out = forward(*wide)
        self._expected = [out.detach()]
        if case.differentiates:
            self._expected += torch.autograd.grad(out, leaves + parameters, inputs.gradient_like(out))
        # Parameter gradients are judged together: alone, that of a bias before a norm is nothing but rounding.
        first_parameter = 1 + len(leaves)
        self._groups = {"result": slice(0, 1)}
        self._groups |= {f"gradient of input {i}": slice(i, i + 1) for i in range(1, first_parameter)}
        if len(self._expected) > first_parameter:
            self._groups["gradient of the parameters"] = slice(first_parameter, None)
        # An operation's inputs are of order 1, and a few elements may happen to cancel or saturate to far less.
        smallest_norm = math.ulp(0) if case.phase == "step" else 1.0
        self._norms = {
            name: max(smallest_norm, math.hypot(*(tensor.norm().item() for tensor in self._expected[group])))
            for name, group in self._groups.items()
        }
        self._stock_errors: dict[str, float] = {}

    def check(self, workload: Workload, results: Sequence[Tensor]) -> float:
        """Returns the largest relative L2 error, or raises. Eager, which sets the scale, is checked first."""
        errors = {
            name: _distance(results[group], self._expected[group]) / self._norms[name]
            for name, group in self._groups.items()
        }
        self._stock_errors = self._stock_errors or errors
        epsilon = max(torch.finfo(operand.torch_dtype).eps for operand in self._case.operands)
        for name, error in errors.items():
            limit = STOCK_ERROR_FACTOR * max(self._stock_errors[name], epsilon)
            limit += self._case.tolerance + workload.variant.tolerance
            if not error <= limit:
                raise BenchError(
                    f"{self._case.id}: {workload.variant.name!r} is wrong and was not timed: "
                    f"the {name} has relative error {error:.2e}, and the limit is {limit:.2e}"
                )
        return max(errors.values())


def _distance(actual: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    distances = []
    for got, wanted in zip(actual, expected, strict=True):
        if got.shape != wanted.shape:
            return math.inf
        got, wanted = torch.atleast_1d(got, wanted)
        # In pieces, because float64 copies of a whole tensor would cost more than timing it.
        rows = max(1, CHUNK_ELEMENTS * len(got) // got.numel())
        distances += [(a.double() - b).norm() for a, b in zip(got.split(rows), wanted.split(rows), strict=True)]
    return torch.stack(distances).norm().item()
