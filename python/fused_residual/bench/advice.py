"""The report's opening lines: which mode to use when, each with this run's figures where it has them."""

import pandas as pd

from .tables import times

SPEED, KEPT, PEAK = "{} eager's speed", "{} the bytes that eager keeps", "{} eager's peak memory"


def which_mode(frame: pd.DataFrame) -> list[str]:
    def of(rows: pd.DataFrame, variant: str) -> pd.DataFrame:
        return rows[rows.variant == variant]

    plain = frame[frame.section.isin(["sizes", "own"])]
    train, inference = plain[plain.phase == "train"], plain[plain.phase == "inference"]
    inplace, compact = of(train, "fused inplace"), of(train, "fused compact")
    norm = of(frame[frame.section == "norm"], "fused")
    steps = frame[(frame.section == "models") & frame.variant.isin(["fused", "patched"])]
    return [
        "Start with the default, inplace=False (“fused” below). It saves passes over memory and allocations. "
        "With a smooth activation it keeps as many bytes for backward as eager does."
        + _here((of(train, "fused").vs_eager, SPEED)),
        "Use inplace=True (“fused inplace”) when x is not needed afterwards and you want the fewest allocations."
        + _here((inplace.vs_eager, SPEED), (inplace.peak_of_eager, PEAK)),
        'Use inplace="residual" (“fused residual”) to accumulate into the skip tensor.'
        + _here((of(train, "fused residual").vs_eager, SPEED)),
        'Short of memory, use strategy="compact", which keeps an 8-bit derivative. For relu and leaky_relu the '
        "default keeps an exact 1-bit mask already." + _here((compact.vs_eager, SPEED), (compact.kept_of_eager, KEPT)),
        "After a BatchNorm, use FusedNormActResidual or make_inplace_safe."
        + _here((norm.vs_eager, SPEED), (norm.kept_of_eager, KEPT)),
        "Without gradients, stock in-place operations are legal too."
        + _here(
            (of(inference, "naive inplace").vs_eager, f"{SPEED} for them"),
            (of(inference, "fused inplace").vs_eager, "{} for inplace=True"),
        ),
        "A whole training step gains much less than one operation, since matrix products and convolutions take most "
        "of it." + _here((steps.vs_eager, SPEED)),
    ]


def _here(*figures: tuple[pd.Series, str]) -> str:
    phrases = [phrase.format(_span(values)) for values, phrase in figures if values.notna().any()]
    return f" Here: {', and '.join(phrases)}." if phrases else ""


def _span(values: pd.Series) -> str:
    low, high = times(values.min()), times(values.max())
    return low if low == high else f"{low} to {high}"
