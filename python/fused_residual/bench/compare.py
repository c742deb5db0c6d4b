"""Finds what changed between two runs. It compares ratios, because times differ with the machine and its load."""

from collections.abc import Iterator
from dataclasses import dataclass

from . import BenchError, ratios
from .results import CaseResult, Run, VariantResult

DEFAULT_THRESHOLD = 0.15
MEMORY_THRESHOLD = 0.02
COMPARED_SETTINGS = ("device", "instruction_set", "threads", "huge_pages", "torch")


@dataclass(frozen=True)
class Change:
    worse: bool
    text: str


@dataclass(frozen=True)
class Comparison:
    notes: list[str]
    changes: list[Change]
    rows: int

    @property
    def regressions(self) -> int:
        return sum(change.worse for change in self.changes)

    def __str__(self) -> str:
        ordered = sorted(self.changes, key=lambda change: not change.worse)
        lines = [f"note: {note}" for note in self.notes]
        lines += [f"{'WORSE ' if change.worse else 'better'}  {change.text}" for change in ordered]
        better = len(self.changes) - self.regressions
        return "\n".join([*lines, f"{self.rows} rows compared: {self.regressions} worse, {better} better"])


def compare_runs(old: Run, new: Run, threshold: float = DEFAULT_THRESHOLD) -> Comparison:
    old_rows, new_rows = _our_rows(old), _our_rows(new)
    shared = [key for key in new_rows if key in old_rows]
    if not shared:
        raise BenchError("the two runs have no timed case in common, so there is nothing to compare")
    notes = [
        f"{name} differs: {getattr(old.environment, name)} -> {getattr(new.environment, name)}"
        for name in COMPARED_SETTINGS
        if getattr(old.environment, name) != getattr(new.environment, name)
    ]
    for age, run, rows in (("old", old, old_rows), ("new", new, new_rows)):
        if run.warning:
            notes.append(f"speed not compared where the {age} run was disturbed. {run.warning}")
        if len(rows) > len(shared):
            notes.append(f"rows found only in the {age} run: {len(rows) - len(shared)}")
    changes = [change for key in shared for change in _changes(*old_rows[key], *new_rows[key], threshold)]
    return Comparison(notes, changes, len(shared))


def _our_rows(run: Run) -> dict[tuple[str, str], tuple[CaseResult, VariantResult]]:
    return {
        (case.id, variant.name): (case, variant)
        for case in run.cases
        for variant in case.variants
        if variant.role == "ours" and variant.passes
    }


def _changes(
    old_case: CaseResult, old: VariantResult, new_case: CaseResult, new: VariantResult, threshold: float
) -> Iterator[Change]:
    row = f"{new_case.id}, {new.name}"
    old_base, new_base, against = ratios.peer(old_case), ratios.peer(new_case), "the faster peer"
    if old_base is None or new_base is None:
        old_base, new_base, against = ratios.fastest(old_case, "eager"), ratios.fastest(new_case, "eager"), "eager"
    assert old_base is not None and new_base is not None
    before, after = ratios.quartiles(ratios.speedups(old, old_base)), ratios.quartiles(ratios.speedups(new, new_base))
    # Beyond the noise: the middle halves of the two runs' passes lie more than the threshold apart.
    worse = after.q3 * (1 + threshold) < before.q1
    better = before.q3 * (1 + threshold) < after.q1
    if (worse or better) and not (old_case.disturbed or new_case.disturbed):
        yield Change(worse, f"{row}: {before.median:.2f}x -> {after.median:.2f}x {against}")
    for name in ("kept_bytes", "peak_bytes"):
        was, now = getattr(old, name), getattr(new, name)
        if was is not None and now is not None and abs(now - was) > MEMORY_THRESHOLD * was:
            yield Change(now > was, f"{row}: {name.replace('_', ' ')} {was:,} -> {now:,}")
