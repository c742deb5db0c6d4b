"""A case's tensors, and one variant bound to them, ready to be checked, timed and measured."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge

from .cases import Case, Forward, Variant

SEED = 0


class Inputs:
    """Shared by all variants of a case, so that they see the same values at the same addresses."""

    def __init__(self, case: Case, device: torch.device) -> None:
        self.case = case
        self.device = device
        generator = torch.Generator(device).manual_seed(SEED)
        self._buffers = [operand.allocate(device) for operand in case.operands]
        self.sources = []
        for operand in case.operands:
            values = torch.randn(operand.shape, generator=generator, device=device).mul_(operand.scale)
            source = operand.allocate(device).copy_(values)
            self.sources.append(source.requires_grad_(case.phase in ("forward", "train")))
        self._gradient_values = torch.randn(case.operands[0].shape, generator=generator, device=device)
        self._gradient_values = self._gradient_values.to(case.operands[0].torch_dtype)
        self._gradients: dict[tuple[torch.dtype, tuple[int, ...]], Tensor] = {}

    def refill(self) -> list[Tensor]:
        """Freshly written tensors that are not leaves, like a layer's output, without a call to the allocator."""
        return [buffer.detach().copy_(source) for buffer, source in zip(self._buffers, self.sources, strict=True)]

    def allocate(self) -> list[Tensor]:
        """Like `refill`, in new memory that lives only as long as something keeps it."""
        pairs = zip(self.case.operands, self.sources, strict=True)
        return [operand.allocate(self.device).copy_(source) for operand, source in pairs]

    def gradient_like(self, out: Tensor) -> Tensor:
        """The incoming gradient: the same values for every variant, in the dtype and layout of its result."""
        if self.case.expanded_gradient or out.dim() == 0:
            return out.new_ones(()).expand(out.shape)
        if out.dtype == torch.float64 != self._gradient_values.dtype:  # the reference's, which is used only once
            return self._gradient_values.double()
        key = (out.dtype, out.stride())
        if key not in self._gradients:
            self._gradients[key] = torch.empty_like(out).copy_(self._gradient_values)
        return self._gradients[key]


def build(variant: Variant, device: torch.device, dtype: torch.dtype) -> tuple[Forward, list[Tensor]]:
    """The variant's callable and its parameters, which are float32 unless the inputs are float64."""
    torch.manual_seed(SEED)
    forward = variant.build()
    if not isinstance(forward, nn.Module):
        return forward, []
    forward.to(device, torch.promote_types(dtype, torch.float32))
    return forward, list(forward.parameters())


class Workload:
    def __init__(self, variant: Variant, inputs: Inputs) -> None:
        self.variant = variant
        self.inputs = inputs
        self._phase = inputs.case.phase
        self.forward, self.parameters = build(variant, inputs.device, inputs.sources[0].dtype)
        self._wanted: list[Any] = []
        self._gradient: Tensor | None = None
        # The rate is tiny so that the weights, and with them the work, stay the same while they are timed.
        self._optimizer = torch.optim.SGD(self.parameters, lr=1e-6) if self._phase == "step" else None

    def prepare(self) -> list[Tensor]:
        arguments = self.inputs.refill()
        # Backward stops at these edges, so the refill's own graph nodes are not timed.
        self._wanted = [*(get_gradient_edge(tensor) for tensor in arguments if tensor.requires_grad), *self.parameters]
        return arguments

    def evaluate(self) -> list[Tensor]:
        """The result, then the gradients of inputs and parameters. Must be called once before `step`."""
        with self.variant.context():
            out = self.forward(*self.prepare())
            if not self.inputs.case.differentiates:
                return [out]
            self._gradient = self.inputs.gradient_like(out)
            return [out.detach(), *torch.autograd.grad(out, self._wanted, self._gradient)]

    def step(self, arguments: Sequence[Tensor]) -> None:
        """What is timed. Freeing the results is part of it, as it is of a training step."""
        with self.variant.context():
            out = self.forward(*arguments)
            if self._optimizer is not None:
                out.backward()
                self._optimizer.step()
                self._optimizer.zero_grad()
            elif self._phase == "train":
                torch.autograd.grad(out, self._wanted, self._gradient)
