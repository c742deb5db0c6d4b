"""Runs programs under `explain`, and reads the lines that their comments mark."""

import inspect
import warnings
from pathlib import Path

from fused_residual import explain

FORBIDDEN_ADVICE = (".data", "retain_graph=True", "version", "downgrade")


def run(program, *, deep=False):
    """The findings, and the error if there was one."""
    with warnings.catch_warnings(), explain(deep=deep) as report:
        warnings.filterwarnings("ignore", message="fused_residual.explain")
        try:
            program()
        except RuntimeError as error:
            if "fused_residual.explain" not in str(error):
                raise
            return report.findings, error
    return report.findings, None


def marked(program, marker):
    """The place of the line with `# <- marker` in a file or function, or None."""
    if isinstance(program, Path):
        file, (lines, first) = str(program), (program.read_text().splitlines(), 1)
    else:
        file, (lines, first) = inspect.getsourcefile(program), inspect.getsourcelines(program)
    return next(((file, number) for number, line in enumerate(lines, first) if f"# <- {marker}" in line), None)


def check(program, kind, *, deep=False, tensor="", cure=""):
    """Runs a function, and holds its first finding to the marked lines, the kind and the given words."""
    findings, error = run(program, deep=deep)
    assert findings, "nothing was found"
    finding = findings[0]
    assert (error is None) == (kind == "silent")
    assert error is None or str(finding) in str(error)
    assert finding.kind == kind, finding
    assert finding.saved_at == marked(program, "saves"), finding
    assert finding.overwritten_at == marked(program, "overwrites"), finding
    assert finding.carried_at == marked(program, "carries"), finding
    assert tensor in finding.tensor
    assert cure in finding.cure
    assert not any(advice in finding.cure for advice in FORBIDDEN_ADVICE)
    return finding
