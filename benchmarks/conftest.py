"""Options, the choice of cases, and the report at the end of a run. See docs/benchmarks.md."""

from pathlib import Path

import bench_suites
import pytest
from fused_residual.bench import BenchError, command, environment, results

try:
    command.require_extra("pytest_benchmark")
except BenchError as error:
    raise SystemExit(str(error)) from None

from fused_residual.bench import harness, publish, tables

RUN = pytest.StashKey[results.Run]()
SETTINGS = pytest.StashKey[harness.Settings]()
OUT = pytest.StashKey[Path]()
ROOT = Path(__file__).resolve().parents[1]
SUITES = {"short": bench_suites.short_suite, "full": bench_suites.full_suite, "smoke": bench_suites.smoke_suite}
EFFORT = {"short": {}, "full": {"attempts": 3}, "smoke": {"passes": 2, "seconds_per_pass": 0.002}}
TRAINING_RUNS = {
    "short": [],
    "full": [(seed, 300) for seed in range(5)],
    "smoke": [(0, 20)],
}


def pytest_addoption(parser):
    group = parser.getgroup("fused-residual benchmarks")
    group.addoption("--full", dest="suite", action="store_const", const="full", default="short", help="every case")
    group.addoption("--smoke", dest="suite", action="store_const", const="smoke", help="a few cases, barely timed")
    group.addoption("--no-compile", action="store_true", help="leave out the torch.compile variants")
    group.addoption("--device", help="cpu, cuda or cuda:N (default: the GPU if there is one)")
    group.addoption("--out", type=Path, help="default: results/<machine> for a whole --full run, else build/report")


def pytest_configure(config):
    option = config.option
    # The table at the end replaces pytest-benchmark's, which --benchmark-verbose brings back.
    option.benchmark_quiet = True
    # Capturing logs switches on torch.compile's structured tracing, which would be billed to its compile time.
    config.pluginmanager.set_blocked("logging-plugin")
    try:
        device = environment.choose_device(option.device)
    except BenchError as error:
        raise pytest.UsageError(str(error)) from None
    config.stash[SETTINGS] = harness.Settings(device, compile=not option.no_compile, **EFFORT[option.suite])
    config.stash[RUN] = results.Run(environment.describe(device, option.suite), [])


def pytest_generate_tests(metafunc):
    config = metafunc.config
    if "case" in metafunc.fixturenames:
        cases = SUITES[config.option.suite](gpu=config.stash[SETTINGS].device.type == "cuda")
        metafunc.parametrize("case", cases, ids=[case.id for case in cases])
    if "seed" in metafunc.fixturenames:
        metafunc.parametrize(("seed", "steps"), TRAINING_RUNS[config.option.suite])


def pytest_collection_modifyitems(config, items):
    if not TRAINING_RUNS[config.option.suite]:
        items[:] = [item for item in items if item.originalname != "test_convergence"]


def pytest_collection_finish(session):
    config = session.config
    if config.option.collectonly or not session.items:
        return
    run, suite = config.stash[RUN], config.option.suite
    everything = len(SUITES[suite](gpu=run.environment.device_type == "cuda")) + len(TRAINING_RUNS[suite])
    if len(session.items) < everything or config.option.no_compile:
        run.environment.suite = f"part of {suite}"
    # Only a whole full run may replace the published one.
    published = ROOT / "results" / environment.machine_slug(run.environment)
    default = published if run.environment.suite == "full" else ROOT / "build" / "report"
    config.stash[OUT] = config.option.out or default
    try:
        publish.prepare_directory(config.stash[OUT])
    except BenchError as error:
        raise pytest.UsageError(str(error)) from None


@pytest.fixture
def run(pytestconfig):
    return pytestconfig.stash[RUN]


@pytest.fixture
def settings(pytestconfig):
    return pytestconfig.stash[SETTINGS]


def pytest_terminal_summary(terminalreporter, exitstatus, config):
    run = config.stash[RUN]
    if not (run.cases or run.trainings):
        return
    out = config.stash[OUT]
    if exitstatus != pytest.ExitCode.OK:
        run.environment.suite += ", unfinished"
        out = ROOT / "build" / "unfinished-report"
    terminalreporter.section(f"fused-residual on {run.environment.device}")
    terminalreporter.line(tables.suite_text(run))
    publish.write_report(run, out)
    terminalreporter.line(f"\nReport: {out / publish.HTML_NAME}")
