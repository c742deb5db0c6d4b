"""Everything that turns a model into a graph."""

import fused_residual as fr
import pytest
import torch
from operations import (
    Operation,
    assert_agree,
    every_operation,
    every_stateless_operation,
    inputs,
    representatives,
    value_and_gradients,
)
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

needs_jit = pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no jit.trace")


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch._dynamo.reset()


@every_operation
def test_fullgraph_with_dynamic_shapes(device, operation):
    ours, stock = operation.pair(device)
    compiled = torch.compile(ours, fullgraph=True, dynamic=True, backend="aot_eager")
    assert_agree(compiled, stock, *inputs(device, shape=(4, 3, 5)))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_agree(compiled, stock, *inputs(device, shape=(6, 3, 7)))


@representatives
def test_inductor(device, operation):
    ours, stock = operation.pair(device, torch.float32)
    assert_agree(torch.compile(ours, fullgraph=True), stock, *inputs(device, torch.float32))


@pytest.mark.parametrize("backend", ["eager", "inductor"])
@pytest.mark.parametrize(("name", "inplace"), [("tanh", False), ("tanh", True), ("relu", False), ("silu", True)])
def test_a_compiled_result_may_be_overwritten_outside(device, backend, name, inplace):
    compiled = torch.compile(fr.FusedActResidual(name, inplace), fullgraph=True, backend=backend)
    stock = Operation(name).pair(device)[1]
    assert_agree(lambda x, residual: compiled(x.clone()).add_(residual), stock, *inputs(device))


@pytest.mark.parametrize("inplace", [True, "residual"])
def test_a_compiled_write_reaches_the_argument(device, inplace):
    compiled = torch.compile(fr.FusedTanhResidual(inplace), fullgraph=True)

    def ours(x, residual):
        x, residual = x.clone(), residual.clone()
        compiled(x, residual)
        return x if inplace is True else residual

    assert_agree(ours, lambda x, residual: x.tanh() + residual, *inputs(device))


@pytest.mark.parametrize(
    "operation",
    [
        Operation("tanh"),
        Operation("tanh", True),
        Operation("gelu", "residual"),
        Operation("leaky_relu", True),
        Operation("silu", True, "compact"),
        Operation("silu", norm="train"),
        Operation("relu", norm="eval"),
    ],
    ids=str,
)
def test_compiled_autograd(device, operation):
    fused = operation.pair(device)[0].fused

    def gradients(context, x, residual):
        x, residual = x.detach().requires_grad_(), residual.detach().requires_grad_()
        loss = fused((x * 1)[1:], (residual * 1)[1:]).square().sum()
        with context:
            loss.backward()
        return x.grad, residual.grad

    for shape in [(4, 3, 5), (4, 3, 5), (6, 3, 7)]:
        arguments = inputs(device, shape=shape)
        compiling = torch._dynamo.compiled_autograd._enable(torch.compile(backend="aot_eager", fullgraph=True))
        assert_close(gradients(compiling, *arguments), gradients(torch.enable_grad(), *arguments))


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last], ids=str)
def test_compiled_autograd_on_images(device, memory_format):
    block = fr.FusedNormActResidual(torch.nn.BatchNorm2d(3), "silu").to(device, torch.float64)
    for shape in [(4, 3, 5, 2), (6, 3, 7, 4), (1, 3, 2, 9)]:
        x = inputs(device, shape=shape)[0].detach().contiguous(memory_format=memory_format).requires_grad_()
        loss = block(x).square().sum()
        with torch._dynamo.compiled_autograd._enable(torch.compile(backend="aot_eager", fullgraph=True)):
            loss.backward()
        assert_close(x.grad, torch.autograd.grad(block(x).square().sum(), x)[0])


def calls(graph):
    return [str(node.target) for node in graph.nodes if node.op == "call_function"]


@every_operation
@pytest.mark.parametrize("strict", [False, True])
def test_export_needs_only_aten(device, operation, strict):
    ours, stock = operation.pair(device)
    program = torch.export.export(ours, tuple(inputs(device)), strict=strict)
    assert not any("fused_residual" in call for call in calls(program.graph))
    assert_agree(program.module(), stock, *inputs(device))


@representatives
def test_onnx_runs_in_onnxruntime(operation):
    onnxruntime = pytest.importorskip("onnxruntime")
    ours, stock = (module.eval() for module in operation.pair("cpu", torch.float32))
    x, residual = (tensor.detach() for tensor in inputs("cpu", torch.float32))
    model = torch.onnx.export(ours, (x, residual), dynamo=True, verbose=False).model_proto
    session = onnxruntime.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])
    (out,) = session.run(None, {"x": x.numpy(), "residual": residual.numpy()})
    assert_close(torch.from_numpy(out), stock(x, residual))


@every_operation
def test_symbolic_trace(device, operation):
    ours, stock = operation.pair(device)
    traced = torch.fx.symbolic_trace(ours)
    traced.graph.eliminate_dead_code()
    traced.recompile()
    assert_agree(traced, stock, *inputs(device))


@representatives
def test_a_symbolic_trace_compiles(device, operation):
    ours, stock = operation.pair(device)
    compiled = torch.compile(torch.fx.symbolic_trace(ours), fullgraph=True, dynamic=True, backend="aot_eager")
    assert_agree(compiled, stock, *inputs(device))


@every_operation
@needs_jit
def test_jit_trace(device, operation):
    ours, stock = operation.pair(device)
    traced = torch.jit.trace(ours, inputs(device))
    assert "fused_residual::" not in str(traced.inlined_graph)
    assert_agree(traced, stock, *inputs(device, shape=(6, 3, 7)))


@needs_jit
def test_a_trace_taken_without_gradients_may_be_added_to(device):
    x, residual = inputs(device)
    with torch.no_grad():
        traced = torch.jit.trace(fr.FusedActResidual("tanh"), x)
    assert_agree(lambda x, r: traced(x).add_(r), lambda x, r: x.tanh() + r, x, residual)


@every_stateless_operation
def test_make_fx_on_real_tensors(device, operation):
    ours, stock = operation.pair(device)
    graph = make_fx(lambda *arguments: value_and_gradients(ours, *arguments))(*inputs(device))
    arguments = inputs(device)
    assert_close(graph(*arguments), value_and_gradients(stock, *arguments))


@pytest.mark.parametrize("activation", ["tanh", "relu", "silu"])
@pytest.mark.parametrize("operator", ["act_residual", "act_residual_", "act_residual_into_"])
def test_opcheck(device, operator, activation):
    first, second = inputs(device)
    first.requires_grad_(operator == "act_residual")
    results = torch.library.opcheck(
        getattr(torch.ops.fused_residual, operator), (first, second, activation, 0.0, "auto")
    )
    assert set(results.values()) == {"SUCCESS"}


def test_opcheck_of_the_norm_block(device):
    parameters = inputs(device, shape=(3,))
    arguments = (*inputs(device), *parameters, None, None, True, 0.1, 1e-5, "silu", 0.0)
    assert set(torch.library.opcheck(torch.ops.fused_residual.norm_act_residual, arguments).values()) == {"SUCCESS"}
