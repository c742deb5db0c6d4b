"""Speed ratios, taken within each pass so that the machine's drift from pass to pass cancels."""

import statistics
from typing import NamedTuple

from .results import CaseResult, Role, VariantResult


class Quartiles(NamedTuple):
    q1: float
    median: float
    q3: float


def quartiles(values: list[float]) -> Quartiles:
    return Quartiles(*(statistics.quantiles(values, method="inclusive") if len(values) > 1 else values * 3))


def seconds(variant: VariantResult) -> float:
    return statistics.median(timed.median for timed in variant.passes)


def speedups(variant: VariantResult, baseline: VariantResult) -> list[float]:
    """How many times faster than `baseline` the variant was, in each pass."""
    return [base.median / own.median for own, base in zip(variant.passes, baseline.passes, strict=True)]


def fastest(case: CaseResult, *roles: Role) -> VariantResult | None:
    timed = [variant for variant in case.variants if variant.role in roles and variant.passes]
    return min(timed, key=seconds, default=None)


def peer(case: CaseResult) -> VariantResult | None:
    """The faster of eager and torch.compile, or None where torch.compile was not tried."""
    tried = any(variant.role == "compiled" for variant in case.variants)
    return fastest(case, "eager", "compiled") if tried else None
