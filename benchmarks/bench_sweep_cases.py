"""The sweep: inputs that nobody tuned for, through every interface."""

import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any

from fused_residual.bench import variants as ways
from fused_residual.bench.cases import Case, Operand
from fused_residual.bench.operations import activation_case, norm_case, size_tag, summation_tolerance

FORCED_AVX2 = "avx2_forced"
IMAGES = (8, 24, 31, 37)
# Primes on both sides of the powers of two at which ATen and the kernels start or add threads.
PRIMES = (7, 251, 2039, 4099, 8191, 8209, 16381, 16411, 32749, 32771, 65521, 65537, 131101, 1_000_003)

# Each is x, the residual if it differs from x, and changes to the case.
Input = tuple[Operand, Operand | None, dict[str, Any]]
VECTORS: dict[str, Input] = {
    **{f"prime_{size}": (Operand((size,)), None, {}) for size in PRIMES},
    "one_pixel": (Operand((1, 1280, 1, 1)), None, {}),
    "transposed_matrix": (Operand((509, 1021), layout="transposed"), None, {}),
    "transposed_x_only": (Operand((509, 1021), layout="transposed"), Operand((509, 1021)), {}),
    "bias_row": (Operand((1021, 384)), Operand((384,)), {}),
}
PICTURES: dict[str, Input] = {
    "rgb": (Operand((5, 3, 97, 131)), None, {}),
    "rgb_channels_last": (Operand((5, 3, 97, 131), layout="channels_last"), None, {}),
    "pooled": (Operand((16, 1280, 1, 1)), None, {}),
    "misaligned": (Operand(IMAGES, layout="misaligned"), None, {}),
    "strided": (Operand(IMAGES, layout="strided"), None, {}),
    "transposed": (Operand(IMAGES, layout="transposed"), None, {}),
    "bias_channel": (Operand(IMAGES), Operand((1, IMAGES[1], 1, 1)), {}),
    "autocast_mixed": (Operand(IMAGES, "bfloat16"), Operand(IMAGES), {"autocast": True}),
    "sum_backward": (Operand(IMAGES), None, {"expanded_gradient": True}),
    "inference": (Operand(IMAGES), None, {"phase": "inference"}),
    "fp16": (Operand(IMAGES, "float16"), None, {}),
    "fp64": (Operand(IMAGES, "float64"), None, {}),
}
CPU_PICTURES: dict[str, Input] = {
    "one_thread": (Operand(IMAGES), None, {"threads": 1}),
    "one_thread_bf16": (Operand(IMAGES, "bfloat16"), None, {"threads": 1}),
    "two_threads": (Operand(IMAGES), None, {"threads": 2}),
    FORCED_AVX2: (Operand(IMAGES), None, {}),
    f"{FORCED_AVX2}_bf16": (Operand(IMAGES, "bfloat16"), None, {}),
}


def _renamed(case: Case, label: str, spec: Input) -> Case:
    x, residual, changes = spec
    name = f"{case.operation}-{label}" + (f"-{size_tag(x.shape)}" if len(x.shape) > 1 else "")
    if residual and residual.elements < x.elements:  # its gradient is a sum
        changes = changes | {"tolerance": max(case.tolerance, summation_tolerance(x, residual.elements))}
    return dataclasses.replace(
        case, name=name, operands=(x, residual or x), memory_passes=0, add_floor=False, **changes
    )


def sweep_cases(gpu: bool) -> Iterator[Case]:
    """Every input meets tanh, and the other activations take turns: each pairing costs a compilation."""
    pictures = PICTURES if gpu else PICTURES | CPU_PICTURES
    others = itertools.cycle(name for name in ways.ACTIVATIONS if name != "tanh")
    for label, spec in (VECTORS | pictures).items():
        for activation in ("tanh", next(others)):
            case = activation_case("sweep", activation, spec[0], ways.activation_interfaces(activation))
            yield _renamed(case, label, spec)
    for (label, spec), activation in zip(pictures.items(), itertools.cycle(ways.ACTIVATIONS)):
        case = norm_case("sweep", activation, spec[0], ways.norm_interfaces(activation, spec[0].shape[1]))
        yield _renamed(case, label, spec)
