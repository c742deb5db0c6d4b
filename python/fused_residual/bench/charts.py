"""The report's charts, as SVG. Each function returns None where the run lacks the rows that it needs."""

import functools
import io
from collections.abc import Callable, Sequence

import matplotlib
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, PercentFormatter

from .document import Chart
from .frame import showcase

STYLE = {
    "font.size": 9.5,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlesize": 10.5,
    "legend.frameon": False,
    "figure.constrained_layout.use": True,
    "svg.fonttype": "none",
    "svg.hashsalt": "fused-residual",  # the same data gives the same file
    "text.parse_math": False,
}
# Okabe-Ito colours, which stay apart for colour-blind readers; the markers do so in print.
SERIES = {
    "eager": ("#666666", "s"),
    "torch.compile": ("#E69F00", "^"),
    "clone": ("#CC79A7", "v"),
    "checkpoint": ("#D55E00", "x"),
    "fused": ("#0072B2", "o"),
    "fused inplace": ("#56B4E9", "D"),
    "fused compact": ("#009E73", "P"),
}
ROLE_COLOURS = {"eager": "#666666", "compiled": "#E69F00", "stock": "#CC79A7", "ours": "#0072B2", "floor": "#BBBBBB"}
SUPERSCRIPTS = str.maketrans("0123456789", "⁰¹²³⁴⁵⁶⁷⁸⁹")
FILE_NAMES: list[str] = []

Draw = Callable[[pd.DataFrame, str], Figure | None]


def _chart(file_name: str, description: str) -> Callable[[Draw], Callable[[pd.DataFrame, str], Chart | None]]:
    FILE_NAMES.append(file_name)

    def decorate(draw: Draw) -> Callable[[pd.DataFrame, str], Chart | None]:
        @functools.wraps(draw)
        def render(frame: pd.DataFrame, machine: str) -> Chart | None:
            with matplotlib.rc_context(STYLE):  # type: ignore[arg-type]
                figure = draw(frame, machine)
                if figure is None:
                    return None
                svg = io.StringIO()
                figure.savefig(svg, format="svg", facecolor="white", metadata={"Date": None, "Creator": None})
            return Chart(file_name, description, svg.getvalue())

        return render

    return decorate


def _panels(count: int, title: str, height: float = 3.8, sharey: bool = False) -> tuple[Figure, Sequence[Axes]]:
    figure = Figure(figsize=(11, height))
    figure.suptitle(title, fontsize=11)
    return figure, figure.subplots(1, count, squeeze=False, sharey=sharey)[0]


def _grouped_bars(axes: Axes, heights: pd.DataFrame, label: Callable[[float], str] | None = None) -> None:
    """One group for each row of `heights`, and in it one bar for each column."""
    variants = [variant for variant in SERIES if variant in heights]
    width = 0.84 / len(variants)
    for offset, variant in enumerate(variants):
        column = heights[variant].reset_index(drop=True).dropna()
        places = column.index + width * (offset - (len(variants) - 1) / 2)
        bars = axes.bar(places, column, 0.92 * width, color=SERIES[variant][0], label=variant)
        if label:
            axes.bar_label(bars, fmt=label)
    axes.set_xticks(range(len(heights)), heights.index)


def _by_size(axes: Axes, rows: pd.DataFrame, y: str) -> None:
    for variant, (colour, marker) in SERIES.items():
        points = rows[rows.variant == variant].dropna(subset=y).sort_values("elements")
        if len(points) >= min(2, rows.elements.nunique()):
            axes.plot(points.elements, points[y], color=colour, marker=marker, markersize=4, label=variant)
    axes.set_xscale("log", base=2)
    axes.grid(axis="y", alpha=0.25)
    axes.xaxis.set_major_formatter(lambda n, _: "2" + str(int(n).bit_length() - 1).translate(SUPERSCRIPTS))
    axes.set_xlabel("elements")


def _sizes(frame: pd.DataFrame) -> pd.DataFrame:
    return frame[(frame.section == "sizes") & (frame.phase == "train") & (frame.variant != "fused compact")]


def _by_size_and_dtype(frame: pd.DataFrame, y: str, title: str, percent: bool) -> Figure | None:
    rows = _sizes(frame)
    if rows.empty:
        return None
    figure, panels = _panels(rows["dtype"].nunique(), title, sharey=True)
    for axes, (dtype, of_dtype) in zip(panels, rows.groupby("dtype", sort=False), strict=True):
        _by_size(axes, of_dtype, y)
        axes.set_title(str(dtype))
    panels[0].set_ylim(bottom=0)
    panels[0].yaxis.set_major_formatter(PercentFormatter(1) if percent else FuncFormatter(lambda v, _: f"{v:g}×"))
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=len(SERIES))
    return figure


@_chart("speedup.svg", "Speed-up over eager by size")
def speedup_by_size(frame: pd.DataFrame, machine: str) -> Figure | None:
    title = f"Speed-up over eager, tanh(x) + r, forward plus backward ({machine})"
    return _by_size_and_dtype(frame, "vs_eager", title, percent=False)


@_chart("floor.svg", "Share of the memory-bandwidth floor by size")
def share_of_floor(frame: pd.DataFrame, machine: str) -> Figure | None:
    title = f"Share of the floor: 100% is a plain copy of the same bytes ({machine})"
    return _by_size_and_dtype(frame, "share_of_floor", title, percent=True)


@_chart("variants.svg", "Speed and memory by variant")
def by_variant(frame: pd.DataFrame, machine: str) -> Figure | None:
    rows = showcase(frame)
    if rows.empty:
        return None
    measures = {
        "vs_eager": ("speed-up over eager", "{:.2f}×"),
        "share_of_floor": ("share of the floor", "{:.0%}"),
        "kept_per_element": ("bytes kept per element", "{:.3g}"),
        "peak_per_element": ("peak bytes per element", "{:.3g}"),
    }
    title = f"{rows.case.iloc[0]} ({machine})"
    figure, panels = _panels(len(measures), title, height=1.1 + 0.24 * len(rows), sharey=True)
    for axes, (column, (heading, style)) in zip(panels, measures.items(), strict=True):
        bars = axes.barh(rows.variant, rows[column].fillna(0), color=rows.role.map(ROLE_COLOURS))
        absent = rows.raises.notna().map({True: "raises", False: ""})
        labels = rows[column].map(style.format).where(rows[column].notna(), absent)
        axes.bar_label(bars, labels.tolist(), padding=3)
        axes.set(title=heading, xticks=[])
        axes.margins(x=0.25, y=0.01)
        axes.spines["bottom"].set_visible(False)
    panels[0].invert_yaxis()
    return figure


@_chart("depth.svg", "Memory of a residual MLP by depth")
def memory_by_depth(frame: pd.DataFrame, machine: str) -> Figure | None:
    rows = frame[frame.section == "depth"]
    if rows.empty:
        return None
    figure, panels = _panels(2, f"Residual tanh MLP, one training step ({machine})")
    for axes, column, title in zip(panels, ("kept_bytes", "peak_bytes"), ("kept for backward", "peak"), strict=True):
        _grouped_bars(axes, rows.pivot_table(column, "depth", "variant") / 2**20)
        axes.set(title=title, xlabel="blocks", ylabel="MiB")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=len(SERIES))
    return figure


@_chart("headline.svg", "Speed-up over eager by size, and bytes kept for backward")
def headline(frame: pd.DataFrame, machine: str) -> Figure | None:
    frame = frame[(frame["dtype"] == "float32") & (frame.phase == "train")]
    speed = _sizes(frame[~frame.variant.isin(["checkpoint", "clone"])])
    if speed.empty:
        return None
    figure, (left, right) = _panels(2, f"float32, forward plus backward ({machine})", height=4)
    _by_size(left, speed, "vs_eager")
    left.set_title("Speed-up over eager, tanh(x) + r")
    left.set_ylim(bottom=0)
    left.yaxis.set_major_formatter(lambda value, _: f"{value:g}×")
    left.legend(loc="upper center", bbox_to_anchor=(0.5, -0.16), ncols=4)

    names = {"tanh": "tanh + add", "relu": "relu + add", "bn+tanh": "BatchNorm +\ntanh + add"}
    rows = frame[frame.section.isin(["sizes", "activations", "norm"]) & frame.operation.isin(list(names))]
    rows = rows[rows.variant.isin(["eager", "torch.compile", "fused", "fused compact"])].sort_values("elements")
    # The largest case, in which per-channel statistics weigh least.
    kept = rows.pivot_table("kept_per_element", "operation", "variant", aggfunc="last")
    kept = kept.reindex(list(names)).dropna(how="all").rename(index=names)
    _grouped_bars(right, kept, lambda count: "1/8" if count == 0.125 else f"{count:.3g}")
    right.set_title("Bytes kept for backward, per element")
    right.margins(y=0.1)
    right.legend(loc="upper center", bbox_to_anchor=(0.5, -0.16), ncols=4)
    return figure
