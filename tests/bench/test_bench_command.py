import json
import subprocess
import sys
from pathlib import Path

import pytest
from bench_records import case, run
from bench_support import cli, contents
from fused_residual.bench import harness, publish, results, timing

ROOT = Path(__file__).resolve().parents[2]


def test_bench_reports_on_a_shape_of_the_users(tmp_path, monkeypatch):
    monkeypatch.setattr(timing, "MAX_CALLS_PER_PASS", 2)
    options = ("--dtype", "bfloat16", "--layout", "channels_last", "--activation", "silu", "--no-compile")
    status, out, progress = cli("bench", "--shape", "2,8,5,7", "--out", tmp_path, *options)
    assert status == 0
    assert "fused inplace" in out
    assert "100%" in progress
    measured = [(case.phase, case.shape, case.dtype, case.operation) for case in results.load(tmp_path).cases]
    assert measured == [(phase, [2, 8, 5, 7], "bfloat16", "silu") for phase in ("train", "forward", "inference")]
    assert not any(str(path).encode() in text for text in contents(tmp_path).values() for path in (tmp_path, ROOT))


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--shape", "100000,100000,100000"], "MiB free"),
        (["--shape", "8,0"], "positive sizes"),
        (["--shape", "8x8"], "positive sizes"),
        (["--shape", "8", "--dtype", "int8"], "invalid choice"),
        (["--shape", "8,8", "--layout", "channels_last"], "needs 4 or 5 dimensions"),
        (["--shape", "8", "--device", "cuda:99"], "not available"),
        (["--shape", "8", "--device", "abacus"], "unknown device"),
        (["--shape", "8", "--out", Path(__file__) / "below-a-file"], "cannot write a report"),
    ],
)
def test_bad_arguments_are_refused_before_anything_runs(arguments, cause, tmp_path, monkeypatch):
    monkeypatch.delattr(harness, "measure")
    status, _, err = cli("bench", "--out", tmp_path / "out", *arguments)
    assert status == 2
    assert cause in err
    assert not (tmp_path / "out").exists()


def test_an_interrupted_run_leaves_earlier_results_whole(tmp_path, monkeypatch):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    publish.write_report(run(case(section="chain")), tmp_path)
    before = contents(tmp_path)
    monkeypatch.setattr(timing, "interleave", interrupt)
    assert cli("bench", "--shape", "8", "--no-compile", "--out", tmp_path)[0] == 130
    assert contents(tmp_path) == before


def test_a_missing_extra_gets_one_line(monkeypatch):
    monkeypatch.setitem(sys.modules, "pandas", None)
    message = "fused-residual: the bench extra is not installed; run: pip install pandas\n"
    assert cli("bench", "--shape", "8") == (2, "", message)


def test_the_commands_load_without_the_extra():
    script = "import sys, fused_residual.bench.command; print({'pandas', 'pytest', 'matplotlib'} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "set()\n"


def test_the_suite_runs_and_feeds_pytest_benchmark(tmp_path, monkeypatch):
    monkeypatch.setenv("OMP_WAIT_POLICY", "passive")  # spinning threads crawl on a shared machine
    options = ["--smoke", "--no-compile", "--out", tmp_path / "out", "--benchmark-json", tmp_path / "saved.json"]
    command = [sys.executable, "-m", "pytest", "benchmarks", "-p", "no:cacheprovider", "-k", "not depth", *options]
    finished = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stdout + finished.stderr
    stored = results.load(tmp_path / "out")
    assert stored.environment.suite == "part of smoke"
    assert {case.section for case in stored.cases} == {
        *("sizes", "layouts", "chain", "activations", "norm", "models", "sweep"),
    }
    assert [training.variant for training in stored.trainings] == ["eager", "fused compact"]
    saved = json.loads((tmp_path / "saved.json").read_text())["benchmarks"]
    timed = [variant for case in stored.cases for variant in case.variants if variant.passes]
    assert sorted(row["stats"]["rounds"] for row in saved) == sorted(
        sum(one.calls for one in variant.passes) for variant in timed
    )
