"""A run as a long-format table, one row for each case and variant. Everything in the report derives from it."""

import math
import statistics
from typing import Any

import pandas as pd

from . import ratios
from .results import ADD_FLOOR, COPY_FLOOR, CaseResult, Run, VariantResult

LABELS = (
    *("case", "section", "operation", "phase", "dtype", "layout", "shape", "elements", "depth", "threads"),
    *("instruction_set", "variant", "role", "raises", "compile_cached", "disturbed"),
)
FIGURES = (
    *("seconds", "spread", "elements_per_second", "gb_per_second", "share_of_floor", "times_add_floor"),
    *("vs_eager", "vs_compile", "vs_peer", "times_save", "eager_seconds", "torch_compile_seconds"),
    *("kept_bytes", "peak_bytes", "allocations", "kept_per_element", "peak_per_element"),
    *("kept_of_eager", "peak_of_eager", "error", "compile_seconds"),
)


def to_frame(run: Run) -> pd.DataFrame:
    rows = [_labels(case, variant) | _figures(case, variant) for case in run.cases for variant in case.variants]
    return pd.DataFrame(rows, columns=[*LABELS, *FIGURES]).astype(dict.fromkeys(FIGURES, float))


def to_csv(frame: pd.DataFrame) -> str:
    # A spreadsheet would run a cell that starts like a formula.
    as_text = frame.replace(r"^([=+\-@\t\r])", r"'\1", regex=True)
    counts = dict.fromkeys(("kept_bytes", "peak_bytes", "allocations"), "Int64")
    return as_text.astype(counts).to_csv(index=False, float_format="%.4g", lineterminator="\n")


def geometric_mean(values: pd.Series) -> float:
    present = values.dropna()
    return statistics.geometric_mean(present) if len(present) else math.nan


def showcase(frame: pd.DataFrame) -> pd.DataFrame:
    """The rows of the training case with the most variants; of equals, the one nearest to 2^20 float32 elements."""
    train = frame[frame.phase == "train"]
    if train.empty:
        return train
    ranked = train.assign(
        variants=-train.groupby("case").variant.transform("size"),
        narrow=train["dtype"] != "float32",
        distance=(train.elements - 2**20).abs(),
    )
    return train[train.case == ranked.sort_values(["variants", "narrow", "distance"]).case.iloc[0]]


def training_frame(run: Run) -> pd.DataFrame:
    """One row for each seed and variant, with the final loss and peak memory also relative to eager's."""
    columns = ["variant", "seed", "steps", "first_loss", "final_loss", "peak_bytes"]
    frame = pd.DataFrame([vars(training) for training in run.trainings], columns=columns)
    eager = frame[frame.variant == "eager"].groupby("seed")[["final_loss", "peak_bytes"]].first()
    return frame.assign(
        loss_of_eager=frame.final_loss / frame.seed.map(eager.final_loss),
        peak_of_eager=frame.peak_bytes / frame.seed.map(eager.peak_bytes),
    )


def _labels(case: CaseResult, variant: VariantResult) -> dict[str, Any]:
    return vars(case) | {
        "case": case.id,
        "disturbed": case.disturbed,
        "shape": "x".join(map(str, case.shape)),
        "elements": math.prod(case.shape),
        "variant": variant.name,
        "role": variant.role,
        "raises": variant.raises,
        "compile_cached": variant.compile_cached,
    }


def _figures(case: CaseResult, variant: VariantResult) -> dict[str, float | None]:
    if not variant.passes:
        return {}
    timed = {other.name: other for other in case.variants if other.passes}
    eager, compiled = ratios.fastest(case, "eager"), ratios.fastest(case, "compiled")
    assert eager is not None
    # A chain is reported per operation, and a model per step.
    operations = 1 if case.phase == "step" else case.depth
    elements = None if case.phase == "step" else math.prod(case.shape)

    def per_operation(value: float | None) -> float | None:
        return _ratio(value, operations)

    def speedup(baseline: VariantResult | None) -> float | None:
        return statistics.median(ratios.speedups(variant, baseline)) if baseline else None

    seconds = ratios.seconds(variant) / operations
    medians = [one.median for one in variant.passes]
    within_passes = statistics.median(one.q3 - one.q1 for one in variant.passes)
    save = timed.get(variant.name.replace("compact", "save")) if "compact" in variant.name else None
    return {
        "seconds": seconds,
        "spread": max(within_passes, max(medians) - min(medians)) / 2 / ratios.seconds(variant),
        "elements_per_second": _ratio(elements, seconds),
        "gb_per_second": case.bytes_moved / seconds / 1e9 or None,
        "share_of_floor": speedup(timed.get(COPY_FLOOR)),
        "times_add_floor": _ratio(1, speedup(timed.get(ADD_FLOOR))),
        "vs_eager": speedup(eager),
        "vs_compile": speedup(compiled),
        "vs_peer": speedup(ratios.peer(case)),
        "times_save": _ratio(1, speedup(save)),
        "eager_seconds": ratios.seconds(eager) / operations,
        "torch_compile_seconds": ratios.seconds(compiled) / operations if compiled else None,
        "kept_bytes": variant.kept_bytes,
        "peak_bytes": variant.peak_bytes,
        "allocations": variant.allocations,
        "kept_per_element": _ratio(per_operation(variant.kept_bytes), elements),
        "peak_per_element": _ratio(per_operation(variant.peak_bytes), elements),
        "kept_of_eager": _ratio(variant.kept_bytes, eager.kept_bytes),
        "peak_of_eager": _ratio(variant.peak_bytes, eager.peak_bytes),
        "error": variant.error,
        "compile_seconds": variant.compile_seconds,
    }


def _ratio(numerator: float | None, denominator: float | None) -> float | None:
    return numerator / denominator if numerator is not None and denominator else None
