"""Allocations, leaks and threads."""

import gc
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import fused_residual as fr
import psutil
import pytest
import torch
from operations import every_operation, inputs, kept_bytes, representatives, value_and_gradients
from torch.multiprocessing.reductions import StorageWeakRef
from torch.profiler import ProfilerActivity, profile

SIZE = 2**14


def large_allocations(work, device):
    if device == "cuda":
        before = torch.cuda.memory_stats()["allocation.all.allocated"]
        work()
        return torch.cuda.memory_stats()["allocation.all.allocated"] - before
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        work()
    return sum(
        event.name() == "[memory]" and event.nbytes() >= SIZE for event in profiler.profiler.kineto_results.events()
    )


def step_allocations(function, device, wanted=slice(None)):
    leaves = inputs(device, torch.float32, (SIZE,))
    operands, incoming = [leaf.clone() for leaf in leaves], torch.randn(SIZE, device=device)
    return large_allocations(lambda: torch.autograd.grad(function(*operands), leaves[wanted], incoming), device)


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x, residual: x.tanh() + residual, 3),
        (fr.FusedTanhResidual(), 2),
        (fr.FusedTanhResidual(strategy="save"), 2),
        (fr.FusedTanhResidual(inplace=True), 1),
        (fr.FusedTanhResidual(inplace="residual"), 1),
        (fr.FusedTanhResidual(inplace="residual", strategy="save"), 1),
    ],
)
def test_allocations_of_forward_plus_backward(device, function, expected):
    assert step_allocations(function, device) == expected


def test_the_block_adds_a_broadcast_residual_over_its_own_result():
    x, residual = inputs("cpu", torch.float32, (4, 3, SIZE))
    block = fr.FusedNormActResidual(torch.nn.BatchNorm1d(3), "relu")
    assert large_allocations(lambda: block(x, residual[:1]), "cpu") == 1


def test_backward_skips_a_gradient_that_is_not_asked_for(device):
    assert step_allocations(fr.FusedTanhResidual(), device, wanted=slice(1, 2)) == 1


@pytest.mark.parametrize("strategy", ["save", "compact"])
def test_nothing_is_kept_when_x_needs_no_gradient(device, strategy):
    x, residual = inputs(device, torch.float32, (SIZE,))
    fused, constant = fr.FusedTanhResidual(True, strategy), x.detach()
    with torch.no_grad():
        assert large_allocations(lambda: fused(x, residual), device) == 0
    assert large_allocations(lambda: fused(constant, residual), device) == 0


def test_recompute_keeps_nothing_new(device):
    assert kept_bytes(fr.FusedTanhResidual(), *inputs(device)) == 0


@every_operation
@pytest.mark.parametrize("backward", [False, True])
def test_a_graph_is_freed_without_the_collector(device, operation, backward):
    gc.disable()
    try:
        x, residual = (leaf.clone() for leaf in inputs(device))
        out = operation.pair(device)[0].fused(x[1:], residual[1:])
        if backward:
            (slope,) = torch.autograd.grad(out.square().sum(), x if not operation.inplace else out, create_graph=True)
            del slope
        storages = [StorageWeakRef(tensor.untyped_storage()) for tensor in (x, residual, out)]
        del x, residual, out
        assert all(storage.expired() for storage in storages)
    finally:
        gc.enable()


@representatives
def test_no_leak_over_10_000_steps_on_views(device, operation):
    fused = operation.pair(device)[0].fused
    x, residual = inputs(device)

    def memory_after(steps):
        for _ in range(steps):
            fused(x.clone()[1:], residual.clone()[1:]).sum().backward()
        on_gpu = torch.cuda.memory_allocated() if device == "cuda" else 0
        return psutil.Process().memory_info().rss + on_gpu, sys.getrefcount(x)

    (memory, references), (memory_later, references_later) = memory_after(500), memory_after(10_000)
    assert memory_later - memory < 50 * 10_000
    assert references_later == references


def test_a_very_long_graph_is_freed(device):
    out = torch.ones(1, device=device, requires_grad=True)
    for _ in range(100_000):
        out = fr.tanh_residual(out, None)
    storage = StorageWeakRef(out.untyped_storage())
    del out
    assert storage.expired()


@representatives
def test_threads_agree(device, operation):
    arguments = inputs(device, shape=(64, 3, 200))

    def run(_):
        return value_and_gradients(operation.pair(device)[0], *arguments)

    with ThreadPoolExecutor(4) as pool:
        torch.testing.assert_close(list(pool.map(run, range(16))), [run(0)] * 16, rtol=0, atol=0)


def test_kernels_release_the_gil():
    x, started, ran = torch.zeros(2**22), threading.Event(), []
    thread = threading.Thread(target=lambda: ran.append(started.wait()))
    interval = sys.getswitchinterval()
    # With no forced switches, the other thread runs only if this one lets go.
    sys.setswitchinterval(1000)
    try:
        thread.start()
        started.set()
        for _ in range(1000):
            if not ran:
                fr.tanh_residual(x, None, inplace=True)
        assert ran
    finally:
        sys.setswitchinterval(interval)
        thread.join()
