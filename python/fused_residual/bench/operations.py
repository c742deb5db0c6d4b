"""Cases that time a single operation."""

import math
from collections.abc import Sequence

import torch

from . import variants as ways
from .cases import DTYPE_TAGS, Case, Operand, Variant
from .results import Phase

# One pre-activation that rounds to the other side of zero changes that element's whole gradient.
KINK_TOLERANCE = 5e-3


def size_tag(shape: tuple[int, ...]) -> str:
    if len(shape) == 1 and shape[0].bit_count() == 1:
        return f"2p{shape[0].bit_length() - 1}"
    return "x".join(map(str, shape))


def summation_tolerance(x: Operand, sums: int) -> float:
    """The rounding of `sums` running sums over x. Inductor adds term by term, where eager's cascade loses less."""
    return torch.finfo(torch.promote_types(x.torch_dtype, torch.float32)).eps * math.sqrt(x.elements / sums)


def _name(operation: str, x: Operand, phase: Phase) -> str:
    return f"{operation}-{DTYPE_TAGS[x.dtype]}-{x.layout}-{phase}-{size_tag(x.shape)}"


def activation_case(
    section: str, activation: str, x: Operand, variants: Sequence[Variant], phase: Phase = "train"
) -> Case:
    passes = 6 if phase == "train" else 3
    name = _name(activation, x, phase)
    return Case(section, name, activation, (x, x), variants, phase, memory_passes=passes, add_floor=True)


def norm_case(section: str, activation: str, x: Operand, variants: Sequence[Variant], phase: Phase = "train") -> Case:
    operation = f"bn+{activation}"
    passes = 9 if phase == "train" else 3
    tolerance = KINK_TOLERANCE if activation in ("relu", "leaky_relu") else summation_tolerance(x, x.shape[1])
    name = _name(operation, x, phase)
    return Case(section, name, operation, (x, x), variants, phase, memory_passes=passes, tolerance=tolerance)


def own_shape_cases(activation: str, shape: tuple[int, ...], dtype: str, layout: str) -> list[Case]:
    x = Operand(shape, dtype, layout)
    return [
        activation_case("own", activation, x, ways.every_variant(activation), "train"),
        activation_case("own", activation, x, ways.every_variant(activation), "forward"),
        activation_case("own", activation, x, ways.inference_variants(activation), "inference"),
    ]
