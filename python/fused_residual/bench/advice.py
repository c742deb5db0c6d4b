"""The report's opening lines: which mode to use when, each with this run's figures where it has them."""

import pandas as pd

from .tables import times


def which_mode(frame: pd.DataFrame) -> list[str]:
    plain = frame[frame.section.isin(["sizes", "own"])]
    train = plain[plain.phase == "train"]

    def of(rows: pd.DataFrame, variant: str) -> pd.DataFrame:
        return rows[rows.variant == variant]

    compact = of(frame[frame.operation.isin(["tanh", *train.operation]) & (frame.phase == "train")], "fused compact")
    norm = of(frame[frame.section == "norm"], "fused")
    steps = frame[(frame.section == "models") & frame.variant.isin(["fused", "patched"])]
    return [
        "Start with the default, inplace=False (“fused” below). It saves passes over memory and allocations. "
        "With a smooth activation it keeps as many bytes for backward as eager does."
        + _here(of(train, "fused").vs_eager, "eager's speed"),
        "Use inplace=True (“fused inplace”) when x is not needed afterwards and you want the fewest allocations."
        + _here(of(train, "fused inplace").vs_eager, "eager's speed")
        + _here(of(train, "fused inplace").peak_of_eager, "its peak memory", "And"),
        'Use inplace="residual" (“fused residual”) to accumulate into the skip tensor.'
        + _here(of(train, "fused residual").vs_eager, "eager's speed"),
        'Short of memory, use strategy="compact", which keeps an 8-bit derivative, or for relu and leaky_relu an exact '
        "1-bit mask." + _here(compact.kept_of_eager, "the bytes that eager keeps"),
        "After a BatchNorm, use FusedNormActResidual or make_inplace_safe."
        + _here(norm.vs_eager, "eager's speed")
        + _here(norm.kept_of_eager, "the bytes that it keeps", "And"),
        "Without gradients, stock in-place operations are legal too."
        + _here(of(plain[plain.phase == "inference"], "naive inplace").vs_eager, "eager's speed")
        + _here(of(plain[plain.phase == "inference"], "fused inplace").vs_eager, "", "With inplace=True:"),
        "A whole training step gains much less than one operation, since matrix products and convolutions take most "
        "of it." + _here(steps.vs_eager, "eager's speed"),
    ]


def _here(values: pd.Series, what: str, opening: str = "Here:") -> str:
    if values.isna().all():
        return ""
    low, high = times(values.min()), times(values.max())
    return f" {opening} {low if low == high else f'{low} to {high}'} {what}".rstrip() + "."
