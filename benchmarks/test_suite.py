"""The benchmarks. `conftest.py` chooses the cases and writes the report."""

import importlib.util
import multiprocessing
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor

import bench_convergence
import pytest
import torch
from bench_suites import full_suite
from bench_sweep_cases import FORCED_AVX2
from fused_residual.bench import BenchError, harness, variants


def measure_with_samples(case, settings):
    samples = defaultdict(list)
    return harness.measure(case, settings, lambda name, seconds: samples[name].extend(seconds)), samples


def measure_by_id(case_id, settings):
    return measure_with_samples(next(case for case in full_suite(gpu=False) if case.id == case_id), settings)


@pytest.fixture(scope="session")
def avx2_process():
    """torch reads ATEN_CPU_CAPABILITY once, so forcing an instruction set takes a process of its own."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("ATEN_CPU_CAPABILITY", "avx2")
            assert process.submit(torch.backends.cpu.get_cpu_capability).result() == "AVX2"
        yield process


def reason_to_skip(case, device):
    if case.operation == "pypi_unet" and importlib.util.find_spec("unet") is None:
        return "needs the unet package: pip install unet==0.7.8"
    if FORCED_AVX2 in case.id and not torch.backends.cpu.get_cpu_capability().startswith("AVX"):
        return "needs a CPU with AVX2"
    try:
        harness.require_memory(case, device)
    except BenchError as error:
        return str(error)
    return None


def hand_over(benchmark, case, samples):
    """Gives pytest-benchmark one row per variant, for its tables, histograms and saved runs.

    Its own loop times one function at a time and cannot interleave variants, and it has no public way to take samples.
    """
    benchmark._mode = "interleaved"
    benchmark.group = case.id
    name, fullname = benchmark.name, benchmark.fullname
    benchmark.params = {"case": case.id}
    for variant, seconds in samples.items():
        benchmark.name, benchmark.fullname = f"{name} {variant}", f"{fullname} {variant}"
        statistics = benchmark._make_stats(iterations=1)
        for sample in seconds:
            statistics.update(sample)


def test_case(case, settings, run, benchmark, request):
    if reason := reason_to_skip(case, settings.device):
        run.cases.append(harness.describe(case, skipped=reason))
        pytest.skip(reason)
    if FORCED_AVX2 in case.id:
        result, samples = request.getfixturevalue("avx2_process").submit(measure_by_id, case.id, settings).result()
    else:
        result, samples = measure_with_samples(case, settings)
    run.cases.append(result)
    hand_over(benchmark, case, samples)
    assert any(variant.role == "ours" and variant.passes for variant in result.variants)


def test_convergence(seed, steps, settings, run):
    for join in (variants.eager("tanh"), variants.fused("tanh", strategy="compact")):
        training = bench_convergence.train(join, seed, steps, settings.device)
        assert training.final_loss < training.first_loss
        run.trainings.append(training)
