"""Which cases the full, the short and the smoke suite hold."""

import dataclasses
from fnmatch import fnmatchcase

import bench_model_cases as steps
import bench_operation_cases as operations
from bench_sweep_cases import sweep_cases
from fused_residual.bench.cases import Case

# Patterns of case ids. The short suite is a subset of the full one, so that `compare` takes one of each.
SHORT = (
    "sizes-*-train-2p1[68]",
    "sizes-*-train-2p2[024]",
    "sizes-*-fp32-*-inference-2p20",
    "chain-*-64",
    "chain-*-4096",
    "activations-relu-*-2p20",
    "norm-bn+tanh-fp32-contiguous-*-16x128x28x28",
    "models-pinn",
    "models-tanh_unet",
    "models-darknet",
    "depth-mlp-[48]_blocks",
    "depth-mlp-16_blocks",
)
SHORT_ON_GPU = (
    *SHORT,
    "sizes-*-train-2p10",
    "sizes-*-train-2p2[68]",
    "activations-*-2p26",
    "norm-bn+silu-*",
)
SHORT_SHOWCASE = "sizes-tanh-fp32-contiguous-train-2p20"
SHORT_VARIANTS = ("eager", "torch.compile", "fused", "fused inplace")


def full_suite(gpu: bool) -> list[Case]:
    return [
        *operations.size_cases(gpu),
        *operations.layout_cases(),
        *operations.chain_cases(),
        *operations.activation_cases(gpu),
        *operations.norm_cases(),
        *steps.model_cases(gpu),
        *steps.depth_cases(gpu),
        *sweep_cases(gpu),
        *operations.growth_cases(),
    ]


def short_suite(gpu: bool) -> list[Case]:
    patterns = SHORT_ON_GPU if gpu else SHORT
    return [_trimmed(case) for case in full_suite(gpu) if any(fnmatchcase(case.id, pattern) for pattern in patterns)]


def _trimmed(case: Case) -> Case:
    if case.section == "sizes" and case.phase == "train" and case.id != SHORT_SHOWCASE:
        return dataclasses.replace(case, variants=[way for way in case.variants if way.name in SHORT_VARIANTS])
    if case.phase == "step":  # compiling a model takes longer than all the rest of its case
        return dataclasses.replace(case, variants=[way for way in case.variants if not way.uses_compile])
    return case


def smoke_suite(gpu: bool) -> list[Case]:
    """The smallest case of each section and operation."""
    smallest: dict[tuple[str, str], Case] = {}
    for case in sorted(full_suite(gpu), key=lambda case: case.operands[0].elements):
        smallest.setdefault((case.section, case.operation), case)
    return [case for case in smallest.values() if case.section != "growth"]
