"""The `fused-residual` command."""

import argparse
import json
from collections.abc import Sequence

from ._explain import command as explain_command
from ._extension import build_info
from .bench import command as bench_command


def _print_info(args: argparse.Namespace) -> int:
    print(json.dumps(build_info(), indent=2))
    return 0


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="fused-residual")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    explain_command.add_commands(commands)
    bench_command.add_commands(commands)
    commands.add_parser("info", help="show what this installation was built for").set_defaults(run=_print_info)
    args = parser.parse_args(argv)
    return args.run(args)
