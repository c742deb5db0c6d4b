import argparse
import contextlib
import io

from fused_residual.bench.command import add_commands


def cli(*arguments):
    """Runs a sub-command and returns its exit status, output and error output."""
    parser = argparse.ArgumentParser()
    add_commands(parser.add_subparsers())
    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.redirect_stderr(io.StringIO()) as err:
        try:
            args = parser.parse_args([str(argument) for argument in arguments])
            status = args.run(args)
        except SystemExit as refusal:
            status = refusal.code
    return status, out.getvalue(), err.getvalue()


def contents(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}
