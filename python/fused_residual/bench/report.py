"""What the report says, and in which order."""

from collections.abc import Iterator

import pandas as pd

from . import advice, charts, tables, targets
from .document import Block, Bullets, Heading, Paragraph, Table
from .frame import showcase, to_frame, training_frame
from .results import Environment, Run
from .tables import table

OWN_SHAPE_PHASES = {"train": "Forward plus backward", "forward": "Forward", "inference": "Inference"}
OPERATION_SECTIONS = {
    "sizes": (
        "tanh(x) + r by size",
        "Inference, forward, and forward plus backward (“train”); 2p20 is 2^20 elements. Each “train” call includes "
        "the fixed cost of starting a backward pass, which dominates small sizes. On a CPU, page faults dominate from "
        "about 32 MiB: the fused operation asks for huge pages, as THP_MEM_ALLOC_ENABLE=1 makes all of torch do.",
    ),
    "layouts": ("Layouts", "Both inputs in the named layout; strided is every other element of the last dimension."),
    "chain": (
        "Small tensors, per operation in a chain",
        "Fifty operations and one backward call, divided by fifty. torch.compile is applied to the operation.",
    ),
    "activations": ("Every activation", "“over save” is the time of the compact strategy over that of save."),
    "norm": ("BatchNorm, activation and add", "In training mode, with the gradients of weight and bias."),
}
KEY = (
    f"“vs” columns are speed-ups, so higher is better, and {tables.LOSS_MARK} marks a loss. The peer is the faster of "
    "eager and torch.compile. “over” columns are costs, so lower is better. The floor is a plain copy of the bytes "
    "that a fused kernel must move, and GB/s counts those bytes for every variant. “kept” stays alive between forward "
    "and backward; “peak” and “allocations” are those of one call, on top of its inputs. Every variant passed a check "
    "against float64 before it was timed."
)
MAIN_VARIANTS = ["fused", "fused inplace", "fused compact"]
LISTED_LOSSES = 40


def compose(run: Run) -> list[Block]:
    frame = targets.with_growth(to_frame(run))
    machine = _machine(run.environment)
    blocks = [
        Heading(f"fused-residual on {run.environment.device}", 1),
        Paragraph(run.warning) if run.warning else None,
        Heading("Which mode to use"),
        Bullets(advice.which_mode(frame)),
        charts.headline(frame, machine),
        Paragraph(KEY),
        *_targets(run),
        *_losses(frame),
        *_operations(frame, machine),
        *_models(run, frame, machine),
        *_sweep(frame),
        *_circumstances(run),
    ]
    return [block for block in blocks if block is not None]


def _machine(environment: Environment) -> str:
    cpu = f", {environment.instruction_set}, {environment.threads} threads" if environment.device_type == "cpu" else ""
    return f"{environment.device}{cpu}, torch {environment.torch}"


def _targets(run: Run) -> Iterator[Block]:
    verdicts = targets.judge(run)
    measured = verdicts[verdicts.status != "not measured"]
    if measured.empty:
        return
    unmeasured = verdicts.drop(measured.index)
    tally = ", ".join(f"{count} {status.lower()}" for status, count in verdicts.status.value_counts().items())
    yield Heading("Targets")
    yield Paragraph(
        f"{tally}, on the cases of this run ({run.environment.suite} suite). Speeds are of forward plus backward. "
        "A figure that is not a mean is the worst row's."
    )
    yield Table(measured)
    if not unmeasured.empty:
        yield Table(unmeasured[["target", "limit"]], "Targets that this run did not measure")


def _losses(frame: pd.DataFrame) -> Iterator[Block]:
    ours = frame[frame.role == "ours"]
    losses = tables.worst_first(ours[ours[["vs_eager", "vs_peer"]].min(axis=1).round(2) < 1])
    yield Heading("Where we lose")
    yield Paragraph(
        f"{len(losses)} of our {len(ours)} rows are slower than eager or torch.compile."
        + (f" The worst {LISTED_LOSSES} follow; the tables below have all." if len(losses) > LISTED_LOSSES else "")
    )
    if not losses.empty:
        yield Table(table(losses.head(LISTED_LOSSES), tables.RATIOS))


def _operations(frame: pd.DataFrame, machine: str) -> Iterator[Block | None]:
    if not frame.section.isin(["own", *OPERATION_SECTIONS]).any():
        return
    yield Heading("Single operations")
    yield charts.by_variant(frame, machine)
    own = frame[frame.section == "own"]
    for phase, rows in (showcase(frame) if own.empty else own).groupby("phase", sort=False):
        yield Heading(f"{OWN_SHAPE_PHASES.get(phase, phase)}, every variant: {rows.case.iloc[0]}", 3)
        yield Table(table(rows, tables.OPERATION))
    for section, (title, text) in OPERATION_SECTIONS.items():
        rows = frame[frame.section == section]
        if rows.empty:
            continue
        yield Heading(title, 3)
        yield Paragraph(text)
        if section == "sizes":
            yield charts.speedup_by_size(frame, machine)
            yield charts.share_of_floor(frame, machine)
        extra = ("times_save",) if section == "activations" else ("times_add_floor",)
        main = rows[rows.variant.isin(MAIN_VARIANTS)]
        yield Table(table(main, (*tables.RATIOS, *extra, "share_of_floor", "kept_per_element", "kept_of_eager")))
        yield _every_row(rows)


def _every_row(rows: pd.DataFrame) -> Table:
    return Table(table(rows, ("case", *tables.OPERATION)), f"Every variant of these cases ({len(rows)} rows)")


def _models(run: Run, frame: pd.DataFrame, machine: str) -> Iterator[Block | None]:
    if not (run.trainings or (frame.phase == "step").any()):
        return
    yield Heading("Whole training steps")
    yield Paragraph("Forward, loss, backward and an SGD update. Memory is on top of the parameters.")
    for case, rows in frame[frame.section == "models"].groupby("case", sort=False):
        yield Heading(f"{case}, input {rows['shape'].iloc[0]}", 3)
        yield Table(table(rows, tables.MODEL))
    if not (rows := frame[frame.section == "depth"]).empty:
        yield Heading("Residual tanh MLP by depth", 3)
        yield charts.memory_by_depth(frame, machine)
        yield Table(table(rows, ("case", *tables.MODEL)))
    if run.trainings:
        yield Heading("Training a deep residual MLP with the compact strategy", 3)
        yield Paragraph("Loss on held-out data. For each seed, both models start alike and see the same batches.")
        yield Table(table(training_frame(run), tables.TRAINING))


def _sweep(frame: pd.DataFrame) -> Iterator[Block]:
    rows = frame[frame.section == "sweep"]
    ours = rows[rows.role == "ours"]
    if not ours.empty:
        yield Heading("Untuned inputs")
        yield Paragraph(
            "Through the module (“fused”), the function, a patched model's own += and torch.compile, worst first. "
            "A compiled call has a fixed cost that no kernel wins back on a small tensor."
        )
        yield Table(tables.sweep_summary(ours))
        yield Table(table(tables.worst_first(ours), tables.RATIOS))
        yield _every_row(rows)
    if not (rows := frame[frame.section == "growth"]).empty:
        yield Heading("Growth with size")
        columns = ("case", "variant", "seconds", "spread", "vs_eager", "peak_bytes", "time_growth", "memory_growth")
        yield Table(table(rows, columns))


def _circumstances(run: Run) -> Iterator[Block]:
    skipped = [{"case": case.id, "reason": case.skipped} for case in run.cases if case.skipped]
    if skipped:
        yield Heading("Skipped")
        yield Table(pd.DataFrame(skipped))
    yield Heading("Environment")
    settings = vars(run.environment).items()
    yield Table(pd.DataFrame({"setting": name.replace("_", " "), "value": str(value)} for name, value in settings))
