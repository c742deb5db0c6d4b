import csv
import re
from pathlib import Path
from xml.etree import ElementTree

import pytest
from bench_records import case, run
from bench_support import cli, contents
from fused_residual.bench import BenchError, environment, frame, publish, results, targets

HOSTILE = "=<script>alert(1)</script> | *x* [a](b) $\\y$"


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    directory = tmp_path_factory.mktemp("report")
    losing = case(2**16, fused=16)
    losing.id = HOSTILE
    skipped = case(7)
    skipped.variants, skipped.skipped = [], "needs the unet package"
    depths = [case(depth, section="depth", depth=depth) for depth in (4, 8)]
    publish.write_report(run(case(), losing, skipped, *depths, device=HOSTILE), directory)
    return directory


def fused_row(*cases):
    return frame.to_frame(run(*cases)).set_index("variant").loc["fused"]


def verdict(words, *cases, **settings):
    verdicts = targets.judge(run(*cases, **settings))
    row = verdicts[verdicts.target.str.contains(words, regex=False)].iloc[0]
    return row.measured, row.status


def test_derived_figures():
    expected = {
        "seconds": 2e-3,
        "vs_eager": 5,
        "vs_compile": 4,
        "vs_peer": 4,
        "share_of_floor": 0.5,
        "times_add_floor": 1.25,
        "elements_per_second": 2**20 / 2e-3,
        "gb_per_second": 24 * 2**20 / 2e-3 / 1e9,
        "kept_per_element": 4,
        "peak_of_eager": 8 / 12,
    }
    assert fused_row(case())[list(expected)].to_dict() == pytest.approx(expected)


def test_ratios_are_taken_within_passes():
    assert fused_row(case(fused=[1, 2, 9], eager=[3, 30, 27])).vs_eager == pytest.approx(3)


def test_a_chain_is_reported_per_operation():
    assert fused_row(case(section="chain", depth=50)).seconds == pytest.approx(2e-3 / 50)


def test_targets_are_judged_on_the_worst_row_or_the_mean():
    cases = case(2**16, fused=4), case(2**20, fused=1), case(2**10, fused=100)
    assert verdict("float32 tanh against the faster peer", *cases) == ("2×", "MISSED")
    assert verdict("the same as a geometric mean", *cases) == ("4×", "met")
    assert verdict("bfloat16 tanh against", *cases) == ("", "not measured")


def test_a_target_against_the_peer_needs_torch_compile():
    assert verdict("float32 tanh against the faster peer", case(compiled=None)) == ("", "not measured")


def test_a_disturbed_case_meets_no_speed_target():
    disturbed = case()
    disturbed.other_load = 0.5
    assert verdict("float32 tanh against the faster peer", disturbed) == ("4×", "disturbed")


def test_a_gpu_run_is_judged_on_the_gpu_targets():
    assert verdict("share of copy bandwidth", case(2**26), device_type="cuda") == ("0.5", "MISSED")


def test_growth_is_per_element():
    cases = case(100, fused=1, section="growth"), case(1000, fused=15, section="growth")
    assert verdict("Linear growth: time", *cases) == ("1.5×", "MISSED")
    assert verdict("Linear growth: peak memory", *cases) == ("1×", "met")


def test_the_report_opens_with_advice_and_shows_losses_refusals_and_skips(report):
    text = (report / "report.md").read_text(encoding="utf-8")
    assert re.findall(r"^## (.*)", text, re.MULTILINE)[:3] == ["Which mode to use", "Targets", "Where we lose"]
    assert "▼ 0.50×" in text.split("## Where we lose")[1].split("\n## ")[0]
    assert "raises: modified by an inplace operation" in text
    assert "needs the unet package" in text


def test_charts_are_files_beside_the_markdown_and_inside_the_page(report):
    linked = re.findall(r"!\[.*\]\((.*)\)", (report / "report.md").read_text(encoding="utf-8"))
    assert sorted(linked) == ["depth.svg", "floor.svg", "headline.svg", "speedup.svg", "variants.svg"]
    assert all(HOSTILE in "".join(ElementTree.parse(report / name).getroot().itertext()) for name in linked)
    addresses = re.findall(r'(?:src|href)="(.{5})', (report / "report.html").read_text(encoding="utf-8"))
    assert [address for address in addresses if not address.startswith("#")] == ["data:"] * len(linked)
    assert "![" not in (report / "summary.md").read_text(encoding="utf-8")


def test_names_stay_text(report):
    assert "<script" not in (report / "report.html").read_text(encoding="utf-8")
    markdown = (report / "report.md").read_text(encoding="utf-8")
    assert r"| =\<script\>alert(1)\</script\> \| \*x\* \[a\](b) \$\\y\$ |" in markdown
    with (report / "results.csv").open(encoding="utf-8") as file:
        assert f"'{HOSTILE}" in {row["case"] for row in csv.DictReader(file)}


def test_the_report_command_reproduces_a_report(report, tmp_path):
    assert cli("report", report, "--out", tmp_path)[0] == 0
    assert contents(tmp_path) == contents(report)


def test_an_interruption_while_writing_leaves_the_earlier_report_whole(tmp_path, monkeypatch):
    publish.write_report(run(case(section="chain")), tmp_path)
    before, write_text = contents(tmp_path), Path.write_text

    def interrupted(path, text, **options):
        write_text(path, text[:100], **options)
        if path.suffix == ".md":
            raise KeyboardInterrupt

    monkeypatch.setattr(Path, "write_text", interrupted)
    with pytest.raises(KeyboardInterrupt):
        publish.write_report(run(case(fused=5, section="chain")), tmp_path)
    assert contents(tmp_path) == before


def test_charts_of_an_earlier_run_do_not_linger(report, tmp_path):
    for name, content in contents(report).items():
        (tmp_path / name).write_bytes(content)
    publish.write_report(run(case(section="chain")), tmp_path)
    assert not (tmp_path / "depth.svg").exists()
    assert results.load(tmp_path).cases[0].section == "chain"


def test_a_damaged_run_is_replaced_and_a_busy_machine_is_named(tmp_path):
    disturbed = case(section="chain")
    disturbed.other_load = 0.5
    (tmp_path / results.FILE_NAME).write_text(results.dumps(run(case()))[:100])
    publish.write_report(run(disturbed, case(64, section="chain")), tmp_path)
    assert "1 of 2 cases were timed, so those times are unreliable" in (tmp_path / "report.md").read_text("utf-8")


def test_files_of_the_user_are_not_overwritten(tmp_path):
    (tmp_path / "report.md").write_text("my thesis")
    with pytest.raises(BenchError, match=r"holds report\.md but no earlier run"):
        publish.write_report(run(case()), tmp_path)
    assert contents(tmp_path) == {"report.md": b"my thesis"}


@pytest.mark.parametrize(
    ("settings", "slug"),
    [
        ({"device": "Intel(R) Xeon(R) Gold 6338 CPU @ 2.00GHz"}, "intel-xeon-gold-6338-cpu-2-00ghz-avx2"),
        ({"device": "NVIDIA H100 80GB HBM3", "device_type": "cuda"}, "nvidia-h100-80gb-hbm3"),
    ],
)
def test_the_machine_is_named_after_its_processor(settings, slug):
    assert environment.machine_slug(run(**settings).environment) == slug
