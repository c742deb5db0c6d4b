import json

import pytest
from bench_records import case, run
from bench_support import cli
from fused_residual.bench import results

GOOD = results.dumps(run(case()))


@pytest.fixture
def compare(tmp_path):
    def call(old, new, *options):
        for name, content in (("old.json", old), ("new.json", new)):
            text = content if isinstance(content, str) else results.dumps(content)
            (tmp_path / name).write_text(text, encoding="utf-8")
        return cli("compare", tmp_path / "old.json", tmp_path / "new.json", *options)

    return call


def test_a_run_survives_storage(tmp_path):
    (tmp_path / results.FILE_NAME).write_text(GOOD)
    assert results.load(tmp_path) == run(case())


def test_a_slower_ratio_is_a_regression(compare):
    status, out, _ = compare(run(case(fused=2)), run(case(fused=4)))
    assert status == 1
    assert "WORSE   sizes-tanh-1048576, fused: 4.00x -> 2.00x the faster peer" in out


def test_a_faster_ratio_is_listed_and_passes(compare):
    status, out, _ = compare(run(case(fused=4)), run(case(fused=2)))
    assert (status, out.splitlines()[-1]) == (0, "1 rows compared: 0 worse, 1 better")


@pytest.mark.parametrize(
    "new",
    [case(fused=6, eager=30, compiled=24), case(fused=2.1), case(fused=[2, 2.2, 4])],
    ids=["slower machine", "under the threshold", "passes overlap"],
)
def test_noise_is_not_a_change(compare, new):
    assert compare(run(case()), run(new))[:2] == (0, "1 rows compared: 0 worse, 0 better\n")


def test_one_disturbed_pass_does_not_hide_a_regression(compare):
    assert compare(run(case(fused=[2, 2, 9])), run(case(fused=5)))[0] == 1


def test_a_case_timed_on_a_busy_machine_is_judged_on_memory_alone(compare):
    disturbed = case(fused=8, kept=8)
    disturbed.other_load = 0.5
    _, out, _ = compare(run(case()), run(disturbed))
    assert "speed not compared where the new run was disturbed" in out
    assert ["kept bytes" in line for line in out.splitlines() if line.startswith("WORSE")] == [True]


def test_the_threshold_can_be_lowered(compare):
    assert compare(run(case()), run(case(fused=2.1)), "--threshold", "2")[0] == 1


def test_keeping_more_is_a_regression(compare):
    status, out, _ = compare(run(case(kept=1)), run(case(kept=4)))
    assert status == 1
    assert "kept bytes 1,048,576 -> 4,194,304" in out


def test_a_run_without_torch_compile_is_compared_against_eager(compare):
    assert compare(run(case()), run(case(compiled=None)))[0] == 0


def test_other_settings_and_missing_rows_are_noted(compare):
    _, out, _ = compare(run(case(), case(64)), run(case(), threads=8))
    assert "threads differs: 2 -> 8" in out
    assert "only in the old run: 1" in out


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "is empty"),
        (GOOD[: len(GOOD) // 2], "is truncated"),
        ("case,variant\n", "is not JSON"),
        (json.dumps({"machine_info": {}, "benchmarks": []}), "is not a fused-residual benchmark run"),
        ("[]", "is not a fused-residual benchmark run"),
        (GOOD.replace('"version":1', '"version":2'), "format version 2"),
        (GOOD.replace('"median":0.01', '"median":"fast"'), 'variants[0].passes[0].median cannot be "fast"'),
        (GOOD.replace('"median":0.01', '"median":NaN'), "cannot be NaN"),
        (GOOD.replace('"median":0.01', '"median":0'), "must be positive"),
        (GOOD.replace('"role":"eager",', ""), "lacks 'role'"),
        (GOOD.replace('"role":"eager"', '"role":"stock"'), "no times for eager"),
        (results.dumps(run(case(64))), "no timed case in common"),
    ],
    ids=lambda value: value if len(value) < 50 else "",
)
def test_a_bad_file_gets_one_line_with_the_cause(compare, text, cause):
    status, out, err = compare(GOOD, text)
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert cause in err


def test_a_missing_file_is_named(tmp_path):
    status, _, err = cli("compare", tmp_path, tmp_path)
    assert status == 2
    assert f"cannot read {tmp_path / 'results.json'}" in err
