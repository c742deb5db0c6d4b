"""What a benchmark is made of: a case is one set of inputs, and its variants are the ways to compute one result."""

import contextlib
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from . import BenchError
from .results import Phase, Role

# Case ids use the short tags, so that selecting "fp16" does not select bfloat16 too.
DTYPE_TAGS = {"float32": "fp32", "bfloat16": "bf16", "float16": "fp16", "float64": "fp64"}
LAYOUTS = ("contiguous", "channels_last", "strided", "transposed", "misaligned")

Forward = Callable[..., torch.Tensor]


@dataclass(frozen=True)
class Operand:
    """An input tensor, filled with normal noise of deviation `scale`."""

    shape: tuple[int, ...]
    dtype: str = "float32"
    layout: str = "contiguous"
    scale: float = 1.0

    def __post_init__(self) -> None:
        if self.layout == "channels_last" and len(self.shape) not in (4, 5):
            raise BenchError(f"the channels_last layout needs 4 or 5 dimensions, not {len(self.shape)}")
        if self.layout == "transposed" and len(self.shape) < 2:
            raise BenchError("the transposed layout needs at least 2 dimensions")

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    @property
    def torch_dtype(self) -> torch.dtype:
        return getattr(torch, self.dtype)

    def allocate(self, device: torch.device) -> torch.Tensor:
        def empty(*shape: int) -> torch.Tensor:
            return torch.empty(shape, dtype=self.torch_dtype, device=device)

        *leading, last = self.shape
        match self.layout:
            case "channels_last":
                tensor = empty(self.shape[0], *self.shape[2:], self.shape[1]).movedim(-1, 1)
            case "strided":
                tensor = empty(*leading, 2 * last)[..., ::2]
            case "transposed":
                tensor = empty(*leading[:-1], last, leading[-1]).mT
            case "misaligned":
                tensor = empty(self.elements + 1)[1:].view(self.shape)
            case _:
                tensor = empty(*self.shape)
        return tensor.detach()


@dataclass(frozen=True)
class Variant:
    name: str
    role: Role
    build: Callable[[], Forward]
    """Makes the callable; the parameters of a module are differentiated too. Runs under a fixed seed."""
    context: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext
    """Encloses forward and backward, inside the timed region."""
    uses_compile: bool = False
    refusal: str | None = None
    """Part of the message with which PyTorch may refuse this variant. Any other error fails the case."""
    tolerance: float = 0.0
    """Relative error allowed on top of the usual limit, for a strategy that is lossy by design."""


@dataclass(frozen=True)
class Case:
    section: str
    name: str
    operation: str
    operands: tuple[Operand, ...]
    variants: Sequence[Variant]
    """The first is plain eager PyTorch, which in float64 is also the reference."""
    phase: Phase = "train"
    memory_passes: int = 0
    """Tensor-sized reads and writes that a fused kernel needs, a multiple of 3; 0 for a case with no floor."""
    add_floor: bool = False
    depth: int = 1
    """Operations in a chain, or blocks in a model."""
    autocast: bool = False
    expanded_gradient: bool = False
    threads: int | None = None
    tolerance: float = 0.0
    """Relative error allowed on top of the usual limit, where rounding can flip a ReLU or builds up."""

    @property
    def id(self) -> str:
        return f"{self.section}-{self.name}"

    @property
    def differentiates(self) -> bool:
        return self.phase != "inference"

    @property
    def bytes_moved(self) -> int:
        return self.memory_passes * self.operands[0].elements * self.operands[0].torch_dtype.itemsize
