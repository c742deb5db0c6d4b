"""The `bench`, `report` and `compare` sub-commands. The `bench` extra is imported only once one of them needs it."""

import argparse
import functools
import importlib.util
import sys
from collections.abc import Callable
from pathlib import Path

from . import BenchError, compare, results
from .cases import DTYPE_TAGS, LAYOUTS
from .variants import ACTIVATIONS

Command = Callable[[argparse.Namespace], int]


def add_commands(subparsers: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    bench = subparsers.add_parser("bench", help="time every variant on a shape of your own and write a report")
    bench.add_argument("--shape", type=_shape, required=True, help="sizes separated by commas, such as 32,64,56,56")
    bench.add_argument("--dtype", choices=DTYPE_TAGS, default="float32")
    bench.add_argument("--layout", choices=LAYOUTS, default="contiguous")
    bench.add_argument("--activation", choices=ACTIVATIONS, default="tanh")
    bench.add_argument("--device", help="cpu, cuda or cuda:N (default: the GPU if there is one)")
    bench.add_argument("--no-compile", action="store_true", help="leave out torch.compile, which is slow to start")
    bench.add_argument("--out", type=Path, default=Path("bench-report"), help="directory (default: %(default)s)")
    bench.set_defaults(run=_bench)

    report = subparsers.add_parser("report", help="write the report again from stored benchmark results")
    report.add_argument("results", type=Path, help="a results.json, or the directory that holds it")
    report.add_argument("--out", type=Path, required=True, help="directory")
    report.set_defaults(run=_report)

    comparison = subparsers.add_parser("compare", help="list what changed between two runs; exit 1 on a regression")
    comparison.add_argument("old", type=Path, help="a results.json, or the directory that holds it")
    comparison.add_argument("new", type=Path, help="likewise")
    comparison.add_argument(
        "--threshold",
        type=_percentage,
        default=compare.DEFAULT_THRESHOLD,
        metavar="PERCENT",
        help=f"smallest change in a speed ratio to list (default: {compare.DEFAULT_THRESHOLD * 100:.0f})",
    )
    comparison.set_defaults(run=_compare)


def require_extra(*more_modules: str) -> None:
    modules = ("matplotlib", "pandas", "psutil", "tqdm", *more_modules)
    missing = [name for name in modules if importlib.util.find_spec(name) is None]
    if missing:
        raise BenchError(f"the bench extra is not installed; run: pip install {' '.join(missing).replace('_', '-')}")


def _shape(text: str) -> tuple[int, ...]:
    sizes = [size.strip() for size in text.split(",")]
    if not all(size.isdecimal() and int(size) > 0 for size in sizes):
        raise argparse.ArgumentTypeError(f"{text!r} is not a list of positive sizes such as 32,64,56,56")
    return tuple(map(int, sizes))


def _percentage(text: str) -> float:
    if not text.replace(".", "", 1).isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a percentage such as 10")
    return float(text) / 100


def _without_traceback(command: Command) -> Command:
    @functools.wraps(command)
    def run(args: argparse.Namespace) -> int:
        try:
            return command(args)
        except BenchError as error:
            print(f"fused-residual: {error}", file=sys.stderr)
            return 2
        except KeyboardInterrupt:
            print("fused-residual: interrupted", file=sys.stderr)
            return 130

    return run


@_without_traceback
def _bench(args: argparse.Namespace) -> int:
    require_extra()
    from . import environment, harness, operations, publish, tables

    device = environment.choose_device(args.device)
    cases = operations.own_shape_cases(args.activation, args.shape, args.dtype, args.layout)
    for case in cases:
        harness.require_memory(case, device)
    publish.prepare_directory(args.out)
    settings = harness.Settings(device, passes=7, seconds_per_pass=0.05, compile=not args.no_compile, progress=True)
    run = results.Run(environment.describe(device, "own shape"), [harness.measure(case, settings) for case in cases])
    publish.write_report(run, args.out)
    print(tables.every_variant_text(run))
    print(f"\nReport: {args.out / publish.HTML_NAME}")
    return 0


@_without_traceback
def _report(args: argparse.Namespace) -> int:
    require_extra()
    from . import publish

    publish.write_report(results.load(args.results), args.out)
    print(f"Report: {args.out / publish.HTML_NAME}")
    return 0


@_without_traceback
def _compare(args: argparse.Namespace) -> int:
    comparison = compare.compare_runs(results.load(args.old), results.load(args.new), args.threshold)
    print(comparison)
    return 1 if comparison.regressions else 0
