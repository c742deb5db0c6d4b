"""Modes and contexts of eager PyTorch."""

import contextlib

import fused_residual as fr
import pytest
import torch
from operations import assert_agree, every_operation, inputs, value_and_gradients
from torch.autograd.graph import allow_mutation_on_saved_tensors, save_on_cpu
from torch.testing import assert_close
from torch.utils.checkpoint import CheckpointError, CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode


@contextlib.contextmanager
def deterministic():
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def flop_counter():
    return FlopCounterMode(display=False)


def within(context, function):
    def run(*arguments):
        with context():
            return function(*arguments)

    return run


@every_operation
@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_without_autograd(device, operation, context):
    arguments = inputs(device)
    ours, stock = (within(context, function)(*arguments) for function in operation.pair(device))
    assert_close(ours, stock)
    assert (ours.requires_grad, ours.is_inference()) == (False, stock.is_inference())


@every_operation
@pytest.mark.parametrize(
    "context",
    [
        save_on_cpu,
        deterministic,
        flop_counter,
        allow_mutation_on_saved_tensors,
        torch.autograd.profiler.profile,
        lambda: torch.autograd.set_detect_anomaly(True),
    ],
)
def test_a_whole_step_in_a_context(device, operation, context):
    def step(function):
        x, residual = (leaf.detach().requires_grad_() for leaf in arguments)
        with context():
            function(x * 1, residual * 1).square().sum().backward()
        return x.grad, residual.grad

    arguments = inputs(device)
    assert_close(*map(step, operation.pair(device)))


def test_a_dispatch_mode_sees_the_write(device):
    def ours(x, residual):
        x = x.clone()
        return x.sin() + fr.tanh_residual(x, residual, inplace=True)

    arguments = inputs(device)
    with allow_mutation_on_saved_tensors():
        actual = value_and_gradients(ours, *arguments)
    assert_close(actual, value_and_gradients(lambda x, r: x.sin() + x.tanh() + r, *arguments))


@every_operation
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("forward_context", [contextlib.nullcontext, flop_counter])
def test_checkpointing(device, operation, reentrant, forward_context):
    ours, stock = operation.pair(device)
    x, residual = inputs(device)
    with forward_context():
        out = checkpoint(lambda x, r: ours(x, r).mul_(2).sin(), x, residual, use_reentrant=reentrant)
    out.sum().backward()
    assert_close((x.grad, residual.grad), torch.autograd.grad((stock(x, residual) * 2).sin().sum(), (x, residual)))


@pytest.mark.parametrize("kind", [torch.nn.Tanh, torch.nn.Sigmoid, torch.nn.ReLU])
@pytest.mark.parametrize("hooked_runs", [{"first"}, {"second"}, {"first", "second"}], ids=["first", "second", "both"])
def test_a_checkpoint_is_right_or_raises_when_hooks_come_and_go(device, kind, hooked_runs):
    activation = kind()
    x, residual = inputs(device)

    def hooks(run):
        return activation.register_forward_hook(lambda *_: None) if run in hooked_runs else contextlib.nullcontext()

    with hooks("first"):
        out = checkpoint(lambda x: fr.act_residual(x, residual, activation).sin(), x, use_reentrant=False)
    with hooks("second"), contextlib.nullcontext() if len(hooked_runs) == 2 else pytest.raises(CheckpointError):
        out.sum().backward()
    if len(hooked_runs) == 2:
        assert_close(x.grad, torch.autograd.grad((activation(x) + residual).sin().sum(), x)[0])


@every_operation
def test_selective_checkpointing(device, operation):
    def policy(context, operator, *args, **kwargs):
        return (
            CheckpointPolicy.MUST_SAVE if operator is torch.ops.aten.cos.default else CheckpointPolicy.PREFER_RECOMPUTE
        )

    def checkpointed(function):
        return lambda *arguments: checkpoint(
            lambda x, r: function(x.cos(), r).sin(),
            *arguments,
            use_reentrant=False,
            context_fn=lambda: create_selective_checkpoint_contexts(policy),
        )

    assert_agree(*map(checkpointed, operation.pair(device)), *inputs(device))


@every_operation
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_autocast_with_mixed_dtypes(device, operation, dtype):
    linear = torch.nn.Linear(5, 5).to(device)
    ours, stock = operation.pair(device, torch.float32)
    arguments = inputs(device, torch.float32)

    def autocast(function):
        return within(lambda: torch.autocast(device, dtype), lambda x, residual: function(linear(x), residual))

    expected = (lambda x, residual: stock(x, residual).to(x.dtype)) if operation.inplace is True else stock
    assert_agree(autocast(ours), autocast(expected), *arguments, rtol=0, atol=8 * torch.finfo(dtype).eps)


@every_operation
def test_meta_tensors(operation):
    arguments = inputs("meta")
    ours, stock = (value_and_gradients(function, *arguments) for function in operation.pair("meta"))
    assert [(t.shape, t.dtype, t.device) for t in ours] == [(t.shape, t.dtype, t.device) for t in stock]


@pytest.mark.parametrize("layout", [torch.jagged, torch.strided], ids=str)
def test_nested_tensors(device, layout):
    x = torch.nested.nested_tensor([torch.randn(2, 3), torch.randn(4, 3)], layout=layout, device=device)
    assert_close(fr.tanh_residual(x, x).unbind(), (x.tanh() + x).unbind())


def test_a_sparse_residual(device):
    x, residual = torch.randn(2, 4, 4, device=device)
    assert_close(fr.tanh_residual(x, residual.to_sparse()), x.tanh() + residual)
