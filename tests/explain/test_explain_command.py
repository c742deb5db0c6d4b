"""`fused-residual explain`, run as a process."""

import argparse
import json
import subprocess
import sys
from pathlib import Path

import pytest
from explain_support import marked
from fused_residual._explain.command import add_commands

CASES = Path(__file__).parent / "cases"

OVERWRITE = """
import torch
def overwrite(activation):
    y = activation(torch.ones(2, requires_grad=True))
    y += 1
    y.sum().backward()
"""


def explain_command(*arguments, cwd):
    command = [sys.executable, "-m", "fused_residual", "explain", "--json", "found.json", *map(str, arguments)]
    result = subprocess.run(command, cwd=cwd, capture_output=True, text=True, timeout=120)
    return result, json.loads((cwd / "found.json").read_text())["findings"]


def parse(*arguments):
    parser = argparse.ArgumentParser()
    add_commands(parser.add_subparsers())
    return parser.parse_args(["explain", *map(str, arguments)])


def test_failing_script(tmp_path):
    path = CASES / "41_regression.py"
    result, (finding,) = explain_command(path, cwd=tmp_path)
    assert result.returncode == 1
    assert list(finding) == ["kind", "tensor", "saved_at", "overwritten_at", "carried_at", "cure"]
    assert finding["kind"] == "carried-state"
    for key, marker in (("saved_at", "saves"), ("overwritten_at", "overwrites")):
        assert finding[key] == dict(zip(("file", "line"), marked(path, marker), strict=True))
    assert result.stderr.startswith(f'Traceback (most recent call last):\n  File "{path}"')
    assert result.stderr.count("cure:") == 1


def test_silent_finding_fails_a_script_that_succeeds(tmp_path):
    result, (finding,) = explain_command("--deep", CASES / "55_thrifty_block.py", cwd=tmp_path)
    assert (result.returncode, finding["kind"], finding["carried_at"]) == (1, "silent", None)
    assert result.stdout.startswith("wrong")
    assert result.stderr.count("cure:") == 1


def test_script_runs_as_under_python(tmp_path):
    (tmp_path / "project").mkdir()
    (tmp_path / "project" / "sibling.py").write_text("VALUE = 7\n")
    (tmp_path / "project" / "main.py").write_text(
        """# coding: latin-1
import atexit, multiprocessing, os, pickle, sys, sibling
def child(): print("child", sibling.VALUE)
if __name__ == "__main__":
    print(ascii("é"), sys.argv, __file__, sys.path[0], __spec__, __package__, flush=True)
    process = multiprocessing.get_context("spawn").Process(target=child)
    process.start()
    process.join()
    atexit.register(lambda: print(len(pickle.dumps(child))))
    os.chdir("project")
    sys.exit()
""",
        encoding="latin-1",
    )
    arguments = ["project/main.py", "--", "--deep", "-h", "--json", "x"]
    expected = subprocess.run([sys.executable, *arguments], cwd=tmp_path, capture_output=True, text=True, check=True)
    result, findings = explain_command(*arguments, cwd=tmp_path)
    assert (result.returncode, result.stdout, result.stderr, findings) == (0, expected.stdout, "", [])


def test_caught_error_on_a_thread_that_outlives_the_script(tmp_path):
    source = f"""{OVERWRITE}
import sys, threading
def train():
    threading.main_thread().join()
    try: overwrite(torch.tanh)
    except RuntimeError: pass
threading.Thread(target=train).start()
sys.exit(3)
"""
    (tmp_path / "main.py").write_text(source, encoding="utf-8-sig")
    result, (finding,) = explain_command("main.py", cwd=tmp_path)
    assert (result.returncode, finding["overwritten_at"]["line"]) == (3, 5)
    assert "Write `y = y + 1`" in result.stderr


def test_cause_of_the_failure_comes_first(tmp_path):
    source = f"""{OVERWRITE}
hidden = torch.ones(2, requires_grad=True).exp()
hidden.data.zero_()
hidden.sum().backward()
try: overwrite(torch.tanh)
except RuntimeError: pass
overwrite(torch.sigmoid)
"""
    (tmp_path / "main.py").write_text(source)
    result, findings = explain_command("--deep", "main.py", cwd=tmp_path)
    assert result.returncode == 1
    assert [finding["tensor"].split("`")[-2] for finding in findings] == ["sigmoid", "tanh", "exp"]


def test_json_is_written_for_a_script_that_does_not_compile(tmp_path):
    (tmp_path / "main.py").write_text("def broken(:\n")
    result, findings = explain_command("main.py", cwd=tmp_path)
    assert (result.returncode, findings) == (1, [])
    assert "SyntaxError" in result.stderr


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["missing.py"], "No such file or directory: 'missing.py'"),
        (["--json", "nowhere/found.json", "main.py"], "nowhere/found.json"),
        (["--json", "main.py", "main.py"], "would overwrite the script"),
    ],
)
def test_bad_paths_stop_before_the_script_runs(arguments, complaint, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("main.py").write_text("print('ran')\n")
    args = parse(*arguments)
    assert args.run(args) == 2
    output = capsys.readouterr()
    assert complaint in output.err
    assert (output.out, Path("main.py").read_text()) == ("", "print('ran')\n")


def test_script_is_required(capsys):
    with pytest.raises(SystemExit):
        parse("--deep")
    assert "required: script.py" in capsys.readouterr().err
