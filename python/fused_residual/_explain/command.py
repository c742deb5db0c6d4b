"""The `explain` command: runs a script as `python` would, inside `explain`."""

import argparse
import builtins
import importlib.machinery
import json
import os
import signal
import sys
import threading
import types
from pathlib import Path

from .finding import Finding
from .session import Report, admitting_misses, reporting_to


def add_commands(subparsers: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    parser = subparsers.add_parser(
        "explain",
        help="run a script and name the line that overwrote a tensor which backward needs",
        description="Run a script unedited. If backward fails, name the lines to blame and the cure.",
        usage="%(prog)s [-h] [--deep] [--json FILE] script.py [args ...]",
    )
    parser.add_argument("--deep", action="store_true", help="also find wrong gradients that PyTorch does not report")
    parser.add_argument("--json", metavar="FILE", type=Path, help="write the findings here, even if the script fails")
    # PARSER, unlike REMAINDER, demands a first word and passes a `--` on to the script.
    parser.add_argument("argv", nargs=argparse.PARSER, metavar="script.py", help="the script and its own arguments")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    argv = args.argv[1:] if args.argv[0] == "--" else args.argv
    json_path = args.json and args.json.absolute()  # the script may change directory

    def save() -> None:
        if json_path:
            document = {"findings": [finding.as_json() for finding in report.findings]}
            json_path.write_text(json.dumps(document, indent=2) + "\n", encoding="utf-8")

    def announce(finding: Finding) -> None:
        save()  # at once, in case the process is killed
        if finding.kind == "silent":
            print(finding, file=sys.stderr)

    report = Report(announce)
    try:
        source = Path(argv[0]).read_bytes()
        if json_path and json_path.exists() and json_path.samefile(argv[0]):
            raise FileExistsError(f"--json {args.json} would overwrite the script")
        save()
    except OSError as error:
        print(f"fused-residual explain: {error}", file=sys.stderr)
        return 2
    with reporting_to(report, deep=args.deep):
        status, failure = _run_as_main(source, argv)
    save()
    raised = [finding for finding in report.findings if finding.kind != "silent"]
    if raised and str(raised[0]) not in failure:  # the script caught the error
        print(*raised, sep="\n", file=sys.stderr)
    return status or int(bool(report.findings))


def _run_as_main(source: bytes, argv: list[str]) -> tuple[int, str]:
    """The exit status, and the message of the exception that ended the script.

    runpy would put `__main__` back at the end, which breaks pickling in threads and atexit handlers.
    """
    path = os.path.abspath(argv[0])
    main = types.ModuleType("__main__")
    loader = importlib.machinery.SourceFileLoader("__main__", path)
    vars(main).update(__file__=path, __loader__=loader, __builtins__=builtins, __cached__=None)
    sys.modules["__main__"], sys.argv = main, argv
    if not sys.flags.safe_path:
        sys.path[0] = os.path.dirname(os.path.realpath(path))
    earlier_threads = set(threading.enumerate())
    try:
        with admitting_misses():
            exec(compile(source, path, "exec", dont_inherit=True), vars(main))
    except SystemExit as stop:
        if stop.code is None or isinstance(stop.code, int):
            return stop.code or 0, ""
        print(stop.code, file=sys.stderr)
        return 1, str(stop.code)
    except BaseException as error:
        script_frames = error.__traceback__ and error.__traceback__.tb_next
        sys.excepthook(type(error), error.with_traceback(script_frames), script_frames)
        return 128 + signal.SIGINT if isinstance(error, KeyboardInterrupt) else 1, str(error)
    finally:
        if any(not thread.daemon for thread in set(threading.enumerate()) - earlier_threads):
            threading._shutdown()  # type: ignore[attr-defined]  # as Python does at exit: ends pools, then joins
    return 0, ""
