"""The stored form of a run, `results.json`: its records, and reading it back with every field checked."""

import dataclasses
import json
import math
import types
import typing
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from . import BenchError

FORMAT = "fused-residual-benchmark"
VERSION = 1
FILE_NAME = "results.json"
ADD_FLOOR = "torch.add floor"
COPY_FLOOR = "copy floor"
BUSY_LOAD = 0.2

# "forward" records the graph but stops before backward; "train" is both; "step" adds a model's optimiser update.
Phase = Literal["inference", "forward", "train", "step"]
Role = Literal["eager", "compiled", "stock", "ours", "floor"]


@dataclass
class Pass:
    """Seconds per call within one pass."""

    q1: float
    median: float
    q3: float
    calls: int

    def __post_init__(self) -> None:
        if not 0 < self.q1 <= self.median <= self.q3:
            raise ValueError("its quartiles must be positive and in order")


@dataclass
class VariantResult:
    name: str
    role: Role
    passes: list[Pass] = field(default_factory=list)
    error: float | None = None
    kept_bytes: int | None = None
    peak_bytes: int | None = None
    allocations: int | None = None
    compile_seconds: float | None = None
    compile_cached: bool | None = None
    raises: str | None = None


@dataclass
class CaseResult:
    id: str
    section: str
    operation: str
    phase: Phase
    dtype: str
    layout: str
    shape: list[int]
    depth: int
    bytes_moved: int
    threads: int
    instruction_set: str
    skipped: str | None = None
    other_load: float | None = None
    """The share of the machine's CPUs that other processes used while the case was timed."""
    variants: list[VariantResult] = field(default_factory=list)

    def __post_init__(self) -> None:
        timed = [variant for variant in self.variants if variant.passes]
        if self.variants and not any(variant.role == "eager" for variant in timed):
            raise ValueError("it has no times for eager")
        if len({len(variant.passes) for variant in timed}) > 1:
            raise ValueError("its variants have different numbers of passes")
        if not self.depth or not all(self.shape):
            raise ValueError("its depth and sizes must be positive")
        _require_unique([variant.name for variant in self.variants])

    @property
    def disturbed(self) -> bool:
        return (self.other_load or 0) > BUSY_LOAD


@dataclass
class Training:
    """One model trained from one seed."""

    variant: str
    seed: int
    steps: int
    first_loss: float
    final_loss: float
    peak_bytes: int


@dataclass
class Environment:
    suite: str
    date: str
    device_type: str
    device: str
    cpu: str
    instruction_set: str
    threads: int
    huge_pages: str
    system: str
    python: str
    torch: str
    fused_residual: str
    commit: str


@dataclass
class Run:
    environment: Environment
    cases: list[CaseResult]
    trainings: list[Training] = field(default_factory=list)

    def __post_init__(self) -> None:
        _require_unique([case.id for case in self.cases])

    @property
    def warning(self) -> str | None:
        busy = [case.id for case in self.cases if case.disturbed]
        if not busy:
            return None
        return (
            f"Other processes used over {BUSY_LOAD:.0%} of the CPUs while {len(busy)} of {len(self.cases)} cases were "
            f"timed, so those times are unreliable: {', '.join(busy[:5])}{', ...' if len(busy) > 5 else ''}"
        )


def dumps(run: Run) -> str:
    """JSON with one record to a line, which keeps both the file and its diffs small."""

    def line(record: Any) -> str:
        fields = dataclasses.asdict(record, dict_factory=lambda pairs: {k: v for k, v in pairs if v is not None})
        return json.dumps(fields, separators=(",", ":"), allow_nan=False)

    cases, trainings = (",\n".join(map(line, records)) for records in (run.cases, run.trainings))
    return (
        f'{{"format":"{FORMAT}","version":{VERSION},\n"environment":{line(run.environment)},\n'
        f'"cases":[\n{cases}\n],\n"trainings":[\n{trainings}\n]}}\n'
    )


def load(path: Path) -> Run:
    """Reads a results file, or the one in a directory."""
    if path.is_dir():
        path = path / FILE_NAME
    try:
        content = path.read_bytes()
        data = json.loads(content)
    except OSError as error:
        raise BenchError(f"cannot read {path}: {error.strerror}") from error
    except (ValueError, RecursionError) as error:
        if not content.strip():
            raise BenchError(f"{path} is empty") from error
        if FORMAT.encode() in content:
            raise BenchError(f"{path} is truncated or damaged: {error}") from error
        raise BenchError(f"{path} is not JSON ({error}); give the {FILE_NAME} of a benchmark run") from error
    if not isinstance(data, dict) or data.get("format") != FORMAT:
        raise BenchError(f'{path} is not a fused-residual benchmark run: it lacks "format": "{FORMAT}"')
    if data.get("version") != VERSION:
        raise BenchError(f"{path} has format version {data.get('version')!r}, and this release reads {VERSION}")
    try:
        return _parse(Run, data, "run")
    except ValueError as error:
        raise BenchError(f"{path} is damaged: {error}") from error


def _require_unique(names: list[str]) -> None:
    repeated = [name for name, count in Counter(names).items() if count > 1]
    if repeated:
        raise ValueError(f"{repeated[0]!r} appears twice")


def _parse(kind: Any, value: Any, where: str) -> Any:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin is types.UnionType:
        return None if value is None else _parse(arguments[0], value, where)
    if origin is list and isinstance(value, list):
        return [_parse(arguments[0], item, f"{where}[{index}]") for index, item in enumerate(value)]
    if isinstance(kind, type) and dataclasses.is_dataclass(kind) and isinstance(value, dict):
        return _parse_record(kind, value, where)
    if kind in (int, float):
        if type(value) in (int, float) and 0 <= value < math.inf and (kind is float or value == int(value)):
            return kind(value)
    elif type(value) is kind or (origin is Literal and value in arguments):
        return value
    raise ValueError(f"{where} cannot be {json.dumps(value)[:40]}")


def _parse_record(kind: Any, value: dict[str, Any], where: str) -> Any:
    parsed = {}
    for member in dataclasses.fields(kind):
        if member.name in value:
            parsed[member.name] = _parse(member.type, value[member.name], f"{where}.{member.name}")
        elif member.default is not None:
            raise ValueError(f"{where} lacks {member.name!r}")
    try:
        return kind(**parsed)
    except ValueError as error:
        raise ValueError(f"{where}: {error}") from error
