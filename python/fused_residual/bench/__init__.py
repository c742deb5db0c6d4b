"""The benchmark harness behind `fused-residual bench` and the suite under `benchmarks/`."""


class BenchError(Exception):
    """A problem that the user can mend. The commands print it as one line, without a traceback."""
