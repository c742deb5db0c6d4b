"""Turns rows of the long-format frame into tables of text, for the report and for the terminal."""

from collections.abc import Callable, Sequence
from typing import Any

import pandas as pd

from . import targets
from .frame import geometric_mean, showcase, to_frame, training_frame
from .results import Run

LOSS_MARK = "▼"


def duration(seconds: float) -> str:
    unit, scale = next(((u, s) for u, s in (("s", 1), ("ms", 1e-3)) if seconds >= 0.9995 * s), ("µs", 1e-6))
    return f"{seconds / scale:.3g} {unit}"


def size(count: float) -> str:
    unit, scale = next(((u, s) for u, s in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)) if count >= s), ("B", 1))
    return f"{count / scale:.4g} {unit}"


def times(ratio: float) -> str:
    return f"{ratio:.2f}×"


def speedup(ratio: float) -> str:
    return f"{LOSS_MARK} {times(ratio)}" if round(ratio, 2) < 1 else times(ratio)


COLUMNS: dict[str, tuple[str, Callable[[Any], str]]] = {
    "case": ("case", str),
    "variant": ("variant", str),
    "seconds": ("time", duration),
    "spread": ("spread", "±{:.0%}".format),
    "eager_seconds": ("eager", duration),
    "torch_compile_seconds": ("torch.compile", duration),
    "vs_eager": ("vs eager", speedup),
    "vs_compile": ("vs compile", speedup),
    "vs_peer": ("vs peer", speedup),
    "times_add_floor": ("over add floor", times),
    "times_save": ("over save", times),
    "share_of_floor": ("share of floor", "{:.0%}".format),
    "elements_per_second": ("G elem/s", lambda rate: f"{rate / 1e9:.3g}"),
    "gb_per_second": ("GB/s", lambda rate: f"{rate:.3g}" if rate < 100 else f"{rate:.0f}"),
    "kept_bytes": ("kept", size),
    "peak_bytes": ("peak", size),
    "kept_per_element": ("kept B/elem", "{:.3g}".format),
    "peak_per_element": ("peak B/elem", "{:.3g}".format),
    "kept_of_eager": ("kept over eager", times),
    "peak_of_eager": ("peak over eager", times),
    "allocations": ("allocations", "{:.0f}".format),
    "time_growth": ("time/elem over smallest", times),
    "memory_growth": ("peak/elem over smallest", times),
    "seed": ("seed", str),
    "steps": ("steps", str),
    "first_loss": ("first loss", "{:.4g}".format),
    "final_loss": ("final loss", "{:.4g}".format),
    "loss_of_eager": ("loss over eager", "{:.3f}×".format),
    "note": ("note", str),
}
MEMORY = ("kept_per_element", "peak_per_element", "allocations")
RATIOS = ("case", "variant", "seconds", "spread", "eager_seconds", "torch_compile_seconds", "vs_eager", "vs_peer")
VARIANTS = ("variant", "seconds", "spread", "vs_eager", "vs_peer")
OPERATION = (*VARIANTS, "elements_per_second", "gb_per_second", "share_of_floor", *MEMORY, "note")
MODEL = (*VARIANTS, "kept_bytes", "kept_of_eager", "peak_bytes", "peak_of_eager", "allocations", "note")
TRAINING = ("seed", "variant", "steps", "first_loss", "final_loss", "loss_of_eager", "peak_bytes", "peak_of_eager")


def table(rows: pd.DataFrame, columns: Sequence[str]) -> pd.DataFrame:
    """The named columns as text under their headings, less those that are empty in every row."""
    if "note" in columns:
        rows = rows.assign(note=[_note(row) for row in rows.itertuples()])
    present = [column for column in columns if rows[column].notna().any()]
    return pd.DataFrame({COLUMNS[name][0]: _formatted(rows[name], COLUMNS[name][1]) for name in present})


def _formatted(values: pd.Series, show: Callable[[Any], str]) -> list[str]:
    return ["" if pd.isna(value) else show(value) for value in values]


def _note(row: Any) -> str | None:
    if not pd.isna(row.raises):
        return f"raises: {row.raises}"
    if not pd.isna(row.compile_seconds):
        return f"compiled in {row.compile_seconds:.1f} s" + (", from the disk cache" if row.compile_cached else "")
    return None


def sweep_summary(ours: pd.DataFrame) -> pd.DataFrame:
    groups = [*ours.groupby("variant", sort=False), ("all", ours)]
    return pd.DataFrame(
        {
            "interface": name,
            "rows": str(len(rows)),
            "slower than eager": str((rows.vs_eager < 1).sum()),
            "geometric mean vs eager": speedup(geometric_mean(rows.vs_eager)),
            "geometric mean vs peer": speedup(geometric_mean(rows.vs_peer)) if rows.vs_peer.notna().any() else "",
        }
        for name, rows in groups
    )


def worst_first(rows: pd.DataFrame) -> pd.DataFrame:
    return rows.loc[rows.vs_peer.fillna(rows.vs_eager).sort_values(kind="stable").index]


def as_text(cells: pd.DataFrame) -> str:
    lines = [list(cells.columns), *cells.to_numpy().tolist()]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def every_variant_text(run: Run) -> str:
    cases = to_frame(run).groupby("case", sort=False)
    return _joined([f"{case}\n{as_text(table(rows, OPERATION))}" for case, rows in cases], run)


def _joined(parts: list[str], run: Run) -> str:
    return "\n\n".join([*parts, run.warning] if run.warning else parts)


def suite_text(run: Run) -> str:
    """One line for each of our variants in each case, then one case in full, then the targets."""
    frame = to_frame(run)
    parts = []
    for section, rows in frame[frame.role == "ours"].groupby("section", sort=False):
        memory = ("kept_of_eager", "peak_of_eager") if rows.phase.iloc[0] == "step" else MEMORY[:1]
        ordered = worst_first(rows) if section == "sweep" else rows
        parts.append(as_text(table(ordered, (*RATIOS, "times_add_floor", "times_save", *memory))))
        if section == "sweep":
            parts.append(as_text(sweep_summary(rows)))
    if not (rows := showcase(frame)).empty:
        parts.append(f"{rows.case.iloc[0]}\n{as_text(table(rows, OPERATION))}")
    if run.trainings:
        parts.append(as_text(table(training_frame(run), TRAINING)))
    parts += [f"skipped {case.id}: {case.skipped}" for case in run.cases if case.skipped]
    measured = targets.judge(run).query("status != 'not measured'")
    if not measured.empty:
        parts.append(as_text(measured[["status", "measured", "limit", "rows", "target"]]))
    return _joined(parts, run)
