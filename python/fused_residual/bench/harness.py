"""Measures one case: check each variant, measure its memory, then time them all side by side."""

import contextlib
import gc
import os
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import psutil
import torch
import torch._dynamo
from torch._dynamo.exc import BackendCompilerFailed
from torch._inductor.exc import InductorError
from tqdm import tqdm

from . import BenchError, memory, ratios, timing
from .cases import Case
from .checking import Reference
from .floors import floors
from .results import CaseResult, Pass, VariantResult
from .workload import Inputs, Workload


@dataclass(frozen=True)
class Settings:
    device: torch.device
    passes: int = 5
    seconds_per_pass: float = 0.04
    attempts: int = 1
    """How often a case may be timed, if other processes disturb it or the machine stalls."""
    compile: bool = True
    progress: bool = False


def require_memory(case: Case, device: torch.device) -> None:
    x = case.operands[0]
    # Sources, buffers, gradients, floors and a step's own tensors; then the float64 reference at its peak.
    tensors = 18 if x.layout == "strided" else 12
    needed = x.elements * (tensors * x.torch_dtype.itemsize + 6 * 8)
    if device.type == "cuda":
        torch.cuda.empty_cache()
    available = torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else psutil.virtual_memory().available
    if needed > available:
        raise BenchError(
            f"shape {','.join(map(str, x.shape))} in {x.dtype} needs about {needed // 2**20:,} MiB with its "
            f"float64 reference, and {device} has {available // 2**20:,} MiB free; use a smaller batch"
        )


def describe(case: Case, skipped: str | None = None) -> CaseResult:
    x = case.operands[0]
    return CaseResult(
        id=case.id,
        section=case.section,
        operation=case.operation,
        phase=case.phase,
        dtype=x.dtype,
        layout=x.layout,
        shape=list(x.shape),
        depth=case.depth,
        bytes_moved=case.bytes_moved,
        threads=case.threads or torch.get_num_threads(),
        instruction_set=torch.backends.cpu.get_cpu_capability(),
        skipped=skipped,
    )


def measure(
    case: Case, settings: Settings, on_samples: Callable[[str, list[float]], None] = lambda name, samples: None
) -> CaseResult:
    """`on_samples` gets each variant's name and the seconds of each call, pass by pass."""
    result = describe(case)
    variants = [variant for variant in case.variants if settings.compile or not variant.uses_compile]
    with _conditions(case, settings.device):
        inputs = Inputs(case, settings.device)
        reference = Reference(inputs)
        timeables: dict[str, timing.Timeable] = {}
        for variant in tqdm(variants, f"checking {case.id}", disable=not settings.progress):
            workload = Workload(variant, inputs)
            result.variants.append(_examine(workload, reference))
            if not result.variants[-1].raises:
                timeables[variant.name] = workload
        del reference
        for name, floor in floors(inputs).items():
            floor.step(floor.prepare())
            timeables[name] = floor
            result.variants.append(VariantResult(name, "floor"))

        for _ in range(settings.attempts):
            blocks, result.other_load = _time(timeables, settings, f"timing   {case.id}")
            if not result.disturbed and not _stalled(blocks):
                break
    by_name = {variant.name: variant for variant in result.variants}
    for name, samples in blocks:
        by_name[name].passes.append(_summarise(samples))
        on_samples(name, samples)
    return result


def _stalled(blocks: list[tuple[str, list[float]]]) -> bool:
    """Whether some variant's time is over twice that of its own fastest pass."""
    passes = defaultdict(list)
    for name, samples in blocks:
        passes[name].append(statistics.median(samples))
    return any(statistics.median(medians) > 2 * min(medians) for medians in passes.values())


def _time(
    timeables: dict[str, timing.Timeable], settings: Settings, label: str
) -> tuple[list[tuple[str, list[float]]], float | None]:
    """The samples of every pass, and the share of the CPUs that other processes used meanwhile."""
    start, used_by_others = time.perf_counter(), _cpu_seconds_of_others()
    turns = timing.interleave(timeables, settings.device, settings.passes, settings.seconds_per_pass)
    blocks = []
    for block in tqdm(turns, label, settings.passes * len(timeables), disable=not settings.progress):
        blocks.append(block)
        gc.collect(0)
    elapsed = time.perf_counter() - start
    load = (_cpu_seconds_of_others() - used_by_others) / elapsed / (os.cpu_count() or 1)
    # The system counts CPU time in ticks, too coarse for a short spell.
    return blocks, round(max(0.0, load), 2) if elapsed > 0.25 else None


def _cpu_seconds_of_others() -> float:
    machine = psutil.cpu_times()
    return machine.user + machine.nice + machine.system - time.process_time()


@contextlib.contextmanager
def _conditions(case: Case, device: torch.device) -> Iterator[None]:
    timing.warm_up_allocator()
    torch.compiler.reset()
    with contextlib.ExitStack() as stack:
        # Past its limit, torch.compile would quietly run eager and be timed as if it had compiled.
        stack.enter_context(torch._dynamo.config.patch(recompile_limit=64, fail_on_recompile_limit_hit=True))
        stack.enter_context(torch.set_grad_enabled(case.differentiates))
        stack.enter_context(torch.autocast(device.type, torch.bfloat16, enabled=case.autocast))
        if case.threads:
            stack.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(case.threads)
        gc.disable()
        stack.callback(gc.enable)
        yield


def _examine(workload: Workload, reference: Reference) -> VariantResult:
    variant = workload.variant
    result = VariantResult(variant.name, variant.role)
    torch._dynamo.utils.counters.clear()
    start = time.perf_counter()
    try:
        outputs = workload.evaluate()
    except (BackendCompilerFailed, InductorError) as error:
        cause = str(error).splitlines()[0]
        raise BenchError(f"torch.compile failed ({cause}); --no-compile leaves it out") from error
    except RuntimeError as error:
        if variant.refusal is None or variant.refusal not in str(error):
            raise
        result.raises = variant.refusal
        return result
    if variant.uses_compile:
        timing.synchronizer(workload.inputs.device)()
        result.compile_seconds = round(time.perf_counter() - start, 2)
        cache = torch._dynamo.utils.counters["inductor"]
        result.compile_cached = cache["fxgraph_cache_hit"] > 0 and cache["fxgraph_cache_miss"] == 0
    result.error = _rounded(reference.check(workload, outputs))
    del outputs
    gc.collect(0)  # garbage freed under watch would be taken off the variant's bill
    result.kept_bytes = memory.kept_for_backward(workload) if workload.inputs.case.differentiates else 0
    _, result.peak_bytes, result.allocations = memory.step_usage(workload)
    return result


def _summarise(samples: list[float]) -> Pass:
    q1, median, q3 = map(_rounded, ratios.quartiles(samples))
    return Pass(q1, median, q3, len(samples))


def _rounded(value: float) -> float:
    return float(f"{value:.4g}")
