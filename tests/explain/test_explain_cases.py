"""The labelled programs in cases/."""

import re
import runpy
from pathlib import Path

import fused_residual
import pytest
import torch
from explain_support import FORBIDDEN_ADVICE, marked, run

CASES = Path(__file__).parent / "cases"


def kind_of(path):
    return re.search(r"kind: ([\w-]+)", path.read_text())[1]


def cases(wanted):
    return pytest.mark.parametrize(
        "path", [path for path in sorted(CASES.glob("*.py")) if wanted(kind_of(path))], ids=lambda path: path.stem
    )


def run_file(path, *, deep=False):
    return run(lambda: runpy.run_path(str(path)), deep=deep)


def line_with(path, text):
    return str(path), next(n for n, line in enumerate(path.read_text().splitlines(), 1) if line.startswith(text))


def assert_marked(path, findings):
    saves, overwrites = marked(path, "saves"), marked(path, "overwrites")
    if path.stem == "25_scripted":
        saves = overwrites = line_with(path, "blend(")
    assert (findings[0].kind, findings[0].saved_at, findings[0].overwritten_at) == (kind_of(path), saves, overwrites)
    assert (findings[0].carried_at is not None) == (kind_of(path) == "carried-state")
    assert not any(advice in finding.cure for finding in findings for advice in FORBIDDEN_ADVICE)


@pytest.mark.parametrize("deep", [False, True])
@cases(lambda kind: kind not in ("clean", "silent"))
def test_failing_case_gives_its_lines_and_kind(path, deep):
    if path.stem == "25_scripted" and not hasattr(torch.jit, "script"):
        pytest.skip("this torch has no TorchScript compiler")
    findings, error = run_file(path, deep=deep)
    assert_marked(path, findings)
    assert "silent" not in [finding.kind for finding in findings]
    assert str(error).startswith("one of the variables needed for gradient computation has been modified")
    for file, line in (findings[0].saved_at, findings[0].overwritten_at):
        assert Path(file).read_text().splitlines()[line - 1].strip() in str(error)


@cases(lambda kind: kind == "silent")
def test_silent_case_is_found_only_by_deep(path, capsys):
    assert run_file(path) == ([], None)
    shallow_output = capsys.readouterr().out
    findings, error = run_file(path, deep=True)
    assert error is None
    assert len(findings) == 1
    assert_marked(path, findings)
    assert capsys.readouterr().out == shallow_output


@pytest.mark.parametrize("deep", [False, True])
@cases(lambda kind: kind == "clean")
def test_clean_case_gives_nothing_and_trains_the_same(path, deep):
    expected = runpy.run_path(str(path))["net"].state_dict()
    namespace = {}
    assert run(lambda: namespace.update(runpy.run_path(str(path))), deep=deep) == ([], None)
    torch.testing.assert_close(namespace["net"].state_dict(), expected, rtol=0, atol=0)


def apply_cure(lines, finding):
    """Edits a program as the cure says, taking the code and the line numbers from the cure's own words."""
    at = finding.overwritten_at.line - 1
    indent = re.match(" *", lines[at])[0]
    if match := re.match(r"Write `(.*?)` at \S+:(\d+)", finding.cure):
        lines[int(match[2]) - 1] = indent + match[1]
    elif match := re.match(r"At the end of each iteration, run `(.*?)`", finding.cure):
        lines.append(indent + match[1])
    else:
        match = re.match(r"Run the forward at \S+:(\d+) again after the update at \S+:(\d+)", finding.cure)
        lines.insert(int(match[2]), lines[int(match[1]) - 1])
    source = "\n".join(lines)
    return source.replace("retain_graph=True", "") if "remove the `retain_graph`" in finding.cure else source


@pytest.mark.parametrize("path", sorted(CASES.glob("s*.py")), ids=lambda path: path.stem)
def test_stated_cure_makes_the_program_run(path, tmp_path):
    findings, _ = run_file(path)
    cured = tmp_path / path.name
    cured.write_text(apply_cure(path.read_text().splitlines(), findings[0]))
    assert "retain_graph" not in cured.read_text()
    assert run_file(cured, deep=True) == ([], None)


def test_offered_fused_op_makes_the_program_run(tmp_path):
    path = CASES / "s0_hourglass.py"
    offer = re.search(r"`(fused_residual\.act_residual\(.*?\))`", run_file(path)[0][0].cure)[1]
    source = path.read_text().replace("far = self.grow(", "x = self.grow[:-1](")
    source = source.replace("far += near", f"skip = near; far = {offer}; far *= 2")
    cured = tmp_path / path.name
    cured.write_text(source)
    assert run(lambda: runpy.run_path(str(cured), {"fused_residual": fused_residual}), deep=True) == ([], None)


@pytest.mark.parametrize(
    ("name", "carrier", "tensor"),
    [
        ("39_video", "        self.scene = torch.tanh", "parameter `tracker.mix.weight`"),
        ("41_regression", "    cost = cost +", "parameter `model.2.weight`"),
        ("s1a_letters", "        memory = advance", "parameter `advance.weight`"),
        ("s4_trend", "    level = 0.3", "parameter `net.2.weight`"),
    ],
)
def test_carried_state_names_the_carrying_line(name, carrier, tensor):
    path = CASES / f"{name}.py"
    finding = run_file(path)[0][0]
    assert (finding.carried_at, finding.tensor) == (line_with(path, carrier), tensor)


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("03_answer_head", "Set `inplace=False` on `head.2` (Dropout)"),
        ("17_catalogue", "`max_norm`"),
        ("27_loader", "Drop `out=`"),
        ("31_policy_epochs", "every weight still gets a gradient"),
        ("37_matching", "out of the forward"),
        ("43_contrast", "`self.others.clone()`"),
        ("s3_categories", "would stop `judge.0.bias`"),
    ],
)
def test_cure_fits_the_case(name, words):
    assert words in run_file(CASES / f"{name}.py")[0][0].cure
