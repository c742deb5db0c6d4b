"""Cases that time one operation on the sizes and layouts that the targets name."""

import dataclasses
import functools
from collections.abc import Iterator

from bench_models import Chain
from fused_residual.bench import variants as ways
from fused_residual.bench.cases import Case, Operand, Variant
from fused_residual.bench.operations import activation_case, norm_case

DTYPES = ("float32", "bfloat16", "float16")
ODD_SIZES = (1021, 100_003, 3_000_017)
NORM_SHAPES = ((8, 512, 7, 7), (16, 128, 28, 28), (32, 64, 56, 56), (32, 64, 112, 112))
CHAIN_LENGTH = 50


def size_cases(gpu: bool) -> Iterator[Case]:
    exponents = range(6, 29 if gpu else 27, 2)
    for dtype in DTYPES:
        sizes = [2**exponent for exponent in exponents if dtype == "float32" or exponent not in (8, 12, 14)]
        for size in sorted([*sizes, *(ODD_SIZES if dtype == "float32" else ODD_SIZES[1:2])]):
            everything = size == 2**20 or (dtype == "float32" and size in (2**10, 2**16, 2**24))
            variants = ways.every_variant("tanh") if everything else ways.main_variants("tanh")
            yield activation_case("sizes", "tanh", Operand((size,), dtype), variants)
        for size in (2**6, 2**10, 2**16, 2**20, 2**24, 2**26) if dtype == "float32" else (2**10, 2**20):
            x = Operand((size,), dtype)
            yield activation_case("sizes", "tanh", x, ways.main_variants("tanh"), "forward")
            yield activation_case("sizes", "tanh", x, ways.inference_variants("tanh"), "inference")


def layout_cases() -> Iterator[Case]:
    for dtype in DTYPES:
        for layout in ("contiguous", "channels_last", "strided"):
            yield activation_case(
                "layouts", "tanh", Operand((8, 64, 56, 56), dtype, layout), ways.main_variants("tanh")
            )


def chain_cases() -> Iterator[Case]:
    def chained(join: Variant, shape: tuple[int, ...]) -> Chain:
        return Chain(join.build(), shape, CHAIN_LENGTH)

    for size in (64, 256, 1024, 4096):
        variants = [
            dataclasses.replace(join, build=functools.partial(chained, join, (size,)))
            for join in ways.main_variants("tanh")
        ]
        operands = (Operand((size,)),)
        yield Case("chain", f"tanh-fp32-{size}", "tanh", operands, variants, depth=CHAIN_LENGTH, tolerance=1e-4)


def activation_cases(gpu: bool) -> Iterator[Case]:
    for activation in ways.ACTIVATIONS:
        ours = [ways.fused(activation, strategy=strategy) for strategy in ("auto", "save", "compact")]
        variants = [*ways.peers(ways.eager(activation)), *ours]
        for exponent in range(16, 27 if gpu else 25, 2):
            yield activation_case("activations", activation, Operand((2**exponent,)), variants)


def norm_cases() -> Iterator[Case]:
    for layout in ("contiguous", "channels_last"):
        for activation in ways.ACTIVATIONS:
            for shape in NORM_SHAPES:
                variants = ways.norm_variants(activation, shape[1])
                yield norm_case("norm", activation, Operand(shape, layout=layout), variants)
        x = Operand(NORM_SHAPES[2], "bfloat16", layout)
        yield norm_case("norm", "silu", x, ways.norm_variants("silu", x.shape[1]))


def growth_cases() -> Iterator[Case]:
    """The smaller size is past the caches already, so that only the growth of the work is left to see."""
    for batch in (32, 320):
        x = Operand((batch, 64, 64, 64))
        for case in (
            activation_case("growth", "tanh", x, ways.main_variants("tanh")),
            norm_case("growth", "silu", x, ways.norm_variants("silu", 64)),
        ):
            variants = [variant for variant in case.variants if not variant.uses_compile]
            yield dataclasses.replace(case, variants=variants, add_floor=False)
