"""Memory as the allocator saw it: the CUDA allocator's statistics, or the CPU allocator's events."""

import gc
import itertools
import os
from collections.abc import Callable
from typing import NamedTuple

import torch

from .workload import Workload

MARK = "fused_residual.bench.mark"

Activity = Callable[[Callable[[], None]], object]


class Usage(NamedTuple):
    """Counted from the start of an activity."""

    live_at_mark: int
    peak: int
    allocations: int


def watch(activity: Activity, device: torch.device) -> Usage:
    """Runs `activity(mark)`, which may call `mark()` once to have the bytes alive at that point noted."""
    return _watch_cuda(activity, device) if device.type == "cuda" else _watch_cpu(activity)


def _watch_cuda(activity: Activity, device: torch.device) -> Usage:
    torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_stats(device)
    at_mark = dict(before)
    activity(lambda: at_mark.update(torch.cuda.memory_stats(device)))
    after = torch.cuda.memory_stats(device)
    live, allocated = "requested_bytes.all.current", "allocation.all.allocated"
    return Usage(
        at_mark[live] - before[live],
        after["requested_bytes.all.peak"] - before[live],
        after[allocated] - before[allocated],
    )


def _watch_cpu(activity: Activity) -> Usage:
    def mark() -> None:
        with torch.profiler.record_function(MARK):
            pass

    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler logs every start and stop
    with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profile:
        activity(mark)
    assert profile.kineto_results is not None
    events = sorted(profile.kineto_results.events(), key=lambda event: event.start_ns())
    mark_time = next((event.start_ns() for event in events if event.name() == MARK), 0)
    changes = [(event.start_ns(), event.nbytes()) for event in events if event.name() == "[memory]"]
    return Usage(
        sum(size for time, size in changes if time <= mark_time),
        max(itertools.accumulate((size for _, size in changes), initial=0)),
        sum(size > 0 for _, size in changes),
    )


def kept_for_backward(workload: Workload) -> int:
    """Bytes that stay alive for the graph alone, once the caller has let go of the inputs and the result.

    The inputs are allocated under watch, so a variant that keeps a reference to one is charged for it.
    """

    def forward_and_let_go(mark: Callable[[], None]) -> None:
        with workload.variant.context():
            graph = workload.forward(*workload.inputs.allocate()).grad_fn
            gc.collect(0)
            mark()
        del graph
        gc.collect(0)

    return watch(forward_and_let_go, workload.inputs.device).live_at_mark


def step_usage(workload: Workload) -> Usage:
    """Peak and allocations of one step, on top of its inputs, parameters and incoming gradient."""
    arguments = workload.prepare()

    def step(_mark: Callable[[], None]) -> None:
        workload.step(arguments)
        gc.collect(0)

    return watch(step, workload.inputs.device)
