"""The speed and memory that the product aims for, and whether a run reached them."""

import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Literal

import pandas as pd

from .frame import geometric_mean, to_frame, training_frame
from .results import Run

COMPARISONS: dict[str, Callable[[float, float], bool]] = {"at least": operator.ge, "at most": operator.le}
UNTIMED_COLUMNS = ("allocations", "kept_per_element", "kept_of_eager", "memory_growth", "loss")
TANH = "section == 'sizes' and phase == 'train'"
USUAL_SIZES = "2**16 <= elements <= 2**24"
RELUS = "operation in ['relu', 'leaky_relu']"
ACTIVATIONS = "section == 'activations' and variant == 'fused'"
NORM = "section == 'norm' and variant == 'fused' and phase == 'train'"
SWEEP = "section == 'sweep' and role == 'ours'"


@dataclass(frozen=True)
class Target:
    text: str
    rows: str
    """A `DataFrame.query` that selects the rows to which the target applies."""
    column: str
    bound: Literal["at least", "at most"]
    limit: float
    mean: bool = False
    """Judged on the geometric mean of the rows, and otherwise on the worst of them."""
    unit: str = "×"


def _tanh_on_cpu(variant: str) -> Iterator[Target]:
    rows = f"{TANH} and {USUAL_SIZES} and variant == '{variant}'"
    for dtype, limit in (("float32", 3), ("bfloat16", 2.5), ("float16", 2.5)):
        text, selected = f"{variant}: {dtype} tanh", f"{rows} and dtype == '{dtype}'"
        yield Target(f"{text} against the faster peer, 2^16 to 2^24", selected, "vs_peer", "at least", limit)
        if dtype == "float32":
            yield Target(f"{text}, the same as a geometric mean", selected, "vs_peer", "at least", 4, mean=True)
        large = f"{TANH} and elements >= 2**20 and variant == '{variant}' and dtype == '{dtype}'"
        yield Target(f"{text}, time over two torch.add calls, from 2^20", large, "times_add_floor", "at most", 1.25)
    chain = f"section == 'chain' and variant == '{variant}'"
    text = f"{variant}: per op in a chain against the faster peer, 64 to 4,096 elements"
    yield Target(text, chain, "vs_peer", "at least", 1.7)


def _on_cpu() -> Iterator[Target]:
    yield from _tanh_on_cpu("fused")
    yield from _tanh_on_cpu("fused inplace")
    rows = f"{ACTIVATIONS} and {USUAL_SIZES}"
    text = "against the faster peer, 2^16 to 2^24"
    yield Target(f"Smooth activations {text}", f"{rows} and not {RELUS}", "vs_peer", "at least", 2)
    yield Target(f"relu and leaky_relu {text}", f"{rows} and {RELUS}", "vs_peer", "at least", 1.5)
    compact = f"variant == 'fused compact' and section != 'own' and {USUAL_SIZES}"
    yield Target("Time of compact over save, 2^16 to 2^24", compact, "times_save", "at most", 1.15)
    yield Target("BatchNorm block against the faster peer, every activation", NORM, "vs_peer", "at least", 2)
    tanh = f"{NORM} and operation == 'bn+tanh' and dtype == 'float32'"
    yield Target("BatchNorm block against the faster peer, float32 tanh", tanh, "vs_peer", "at least", 3)


def _on_gpu() -> Iterator[Target]:
    tanh = f"{TANH} and variant in ['fused', 'fused inplace']"
    for text, rows in (("tanh", tanh), ("Every activation", ACTIVATIONS)):
        large = f"{rows} and elements >= 2**26"
        yield Target(f"{text}: share of copy bandwidth, from 2^26", large, "share_of_floor", "at least", 0.9, unit="")
    yield Target("tanh against eager, up to 2^18", f"{tanh} and elements <= 2**18", "vs_eager", "at least", 1.5)
    yield Target("tanh against torch.compile, up to 2^18", f"{tanh} and elements <= 2**18", "vs_compile", "at least", 2)
    yield Target("BatchNorm block against eager", NORM, "vs_eager", "at least", 1.5)
    yield Target("BatchNorm block against torch.compile", NORM, "vs_compile", "at least", 1)


def _on_any_device() -> Iterator[Target]:
    inplace = f"{TANH} and variant == 'fused inplace'"
    yield Target("Allocations in place, forward plus backward", inplace, "allocations", "at most", 1, unit="")
    kept = "section in ['sizes', 'activations'] and dtype == 'float32'"
    for text, rows, limit in (
        ("relu and leaky_relu", f"{kept} and variant == 'fused' and {RELUS}", 0.125),
        ("compact", f"{kept} and variant == 'fused compact'", 1),
    ):
        yield Target(f"Bytes kept per float32 element, {text}", rows, "kept_per_element", "at most", limit, unit="")
    text = "BatchNorm block, bytes kept over eager's: half, plus per-channel statistics"
    yield Target(text, NORM, "kept_of_eager", "at most", 0.51)
    text = "Residual MLP with compact, final loss over the stock model's, mean of the seeds"
    yield Target(text, "section == 'convergence' and variant == 'fused compact'", "loss", "at most", 1.02, mean=True)
    pinn = "operation == 'pinn' and variant == 'fused'"
    yield Target("Physics-informed step against eager", pinn, "vs_eager", "at least", 1)
    yield Target("Physics-informed step against eager, the further aim", pinn, "vs_eager", "at least", 1.5)
    darknet = "operation == 'darknet' and variant == 'patched'"
    yield Target("Patched Darknet, bytes kept over eager's", darknet, "kept_of_eager", "at most", 0.7)
    patched = "phase == 'step' and variant == 'patched'"
    yield Target("Patched Darknet and U-Net steps against eager", patched, "vs_eager", "at least", 1)
    text = "Under torch.compile against the compiled plain expression, geometric mean"
    yield Target(text, "variant == 'fused compiled'", "vs_compile", "at least", 1, mean=True)
    for text, rows in (
        ("every interface", SWEEP),
        ("outside torch.compile", f"{SWEEP} and variant != 'fused compiled'"),
    ):
        text = f"Untuned inputs, {text}"
        yield Target(f"{text}: against eager", rows, "vs_eager", "at least", 1)
        yield Target(f"{text}: against the faster peer, geometric mean", rows, "vs_peer", "at least", 2, mean=True)
    text = "Linear growth: {} per element at ten times the size, over that at the usual size"
    yield Target(text.format("time"), "role == 'ours'", "time_growth", "at most", 1.25)
    yield Target(text.format("peak memory"), "role == 'ours'", "memory_growth", "at most", 1.01)


def with_growth(frame: pd.DataFrame) -> pd.DataFrame:
    """Adds, to the larger cases of the growth section, time and peak per element relative to the smallest case."""
    growth = frame[frame.section == "growth"].sort_values("elements")
    smallest = growth.groupby(["operation", "variant"])[["elements", "elements_per_second", "peak_per_element"]]
    first = smallest.transform("first")
    larger = growth.elements > first.elements
    return frame.assign(
        time_growth=(first.elements_per_second / growth.elements_per_second)[larger],
        memory_growth=(growth.peak_per_element / first.peak_per_element)[larger],
    )


def judge(run: Run) -> pd.DataFrame:
    """One row for each target of the run's device: its figure, and "met", "MISSED", "disturbed" or "not measured"."""
    trainings = training_frame(run).rename(columns={"loss_of_eager": "loss"}).assign(section="convergence")
    frame = pd.concat([with_growth(to_frame(run)), trainings], ignore_index=True)
    specific = _on_gpu() if run.environment.device_type == "cuda" else _on_cpu()
    return pd.DataFrame([_judge(target, frame) for target in (*specific, *_on_any_device())])


def _judge(target: Target, frame: pd.DataFrame) -> dict[str, str]:
    rows = frame.query(target.rows, engine="python").dropna(subset=target.column)
    verdict = {"target": target.text, "limit": f"{target.bound} {target.limit:g}{target.unit}"}
    if rows.empty:
        return verdict | {"measured": "", "status": "not measured", "rows": "", "worst row": ""}
    values = rows[target.column].astype(float)
    holds = COMPARISONS[target.bound]
    worst = rows.loc[values.idxmin() if target.bound == "at least" else values.idxmax()]
    figure = round(geometric_mean(values) if target.mean else worst[target.column], 3)
    within = holds(values.round(3), target.limit)
    status = "met" if holds(figure, target.limit) else "MISSED"
    if target.column not in UNTIMED_COLUMNS and rows.disturbed.any():
        status = "disturbed"
    return verdict | {
        "measured": f"{figure:g}{target.unit}",
        "status": status,
        "rows": f"mean of {len(rows)}" if target.mean else f"{pd.Series(within).sum()} of {len(rows)} met",
        "worst row": "" if target.mean else f"{worst.case}, {worst.variant}",
    }
