"""What only a GPU can show."""

import fused_residual as fr
import pytest
import torch
from operations import Operation, every_dtype, inputs, representatives, value_and_gradients
from torch.profiler import ProfilerActivity, profile
from torch.testing import assert_close


def test_the_kernels_are_built_in(gpu):
    assert fr.build_info()["cuda_architectures"]
    assert fr.tanh_residual(*inputs(gpu)).grad_fn.name() == "ActResidualBackward"


@every_dtype
@pytest.mark.parametrize("start", [0, 1], ids=["aligned", "misaligned"])
@pytest.mark.parametrize("name", ["tanh", "relu"])
def test_one_launch_each_way(gpu, dtype, start, name):
    x, residual = (tensor.detach()[start:].requires_grad_() for tensor in inputs(gpu, dtype, (100_003,)))
    incoming = torch.ones_like(x)
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        torch.autograd.grad(fr.act_residual(x, residual, name), (x, residual), incoming)
        torch.cuda.synchronize()
    on_gpu = [event.name for event in profiler.events() if event.device_type == torch.autograd.DeviceType.CUDA]
    assert ["run_threads" in name for name in on_gpu] == [True, True], on_gpu


@representatives
def test_graph_capture(gpu, operation):
    """Capture fails on any host synchronisation, and misses a launch on any other stream."""
    ours, stock = operation.pair(gpu)
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        arguments = inputs(gpu)
        value_and_gradients(ours, *arguments)
    torch.cuda.synchronize()
    with torch.cuda.graph(graph, stream=side):
        captured = value_and_gradients(ours, *arguments)
    for argument in arguments:
        argument.detach().normal_()
    graph.replay()
    assert_close(captured, value_and_gradients(stock, *arguments))


@pytest.mark.parametrize("operation", [Operation("tanh"), Operation("relu", norm="train")], ids=str)
def test_a_device_that_is_not_the_current_one(gpu, operation):
    if torch.cuda.device_count() < 2:
        pytest.skip("one GPU only")
    arguments = inputs("cuda:1")
    assert_close(*(value_and_gradients(function, *arguments) for function in operation.pair("cuda:1")))


@pytest.mark.parametrize("inplace", [False, True, "residual"])
def test_a_residual_on_the_cpu_is_refused(gpu, inplace):
    with pytest.raises(RuntimeError, match="same device"):
        fr.tanh_residual(torch.ones(3, device=gpu), torch.ones(3), inplace=inplace)
