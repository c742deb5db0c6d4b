"""Operands that one kernel does not cover, and so go through a separate copy or add."""

import fused_residual as fr
import pytest
import torch
from operations import Operation, assert_agree, inputs
from torch.autograd import gradcheck, gradgradcheck
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

BLOCK = Operation("silu", norm="batch")
CASES = {
    "broadcast x": (Operation("tanh"), lambda x, residual: (x[:1], residual)),
    "block, broadcast residual": (BLOCK, lambda x, residual: (x, residual[0, :, :1])),
    "block, broadcast x": (BLOCK, lambda x, residual: (x[..., :1], residual)),
    "block, transposed x": (BLOCK, lambda x, residual: (x.transpose(0, 2), residual.transpose(0, 2))),
    "block, constant x": (BLOCK, lambda x, residual: (torch.ones_like(x).cumsum(0), residual[:1])),
}


@pytest.fixture(params=CASES)
def pair(request, device):
    operation, pick = CASES[request.param]
    modules = [module.requires_grad_(False) for module in operation.pair(device)]
    return [lambda x, residual, module=module: module(*pick(x, residual)).add_(x.sum()) for module in modules]


def test_first_and_second_derivatives(device, pair):
    arguments = inputs(device, shape=(2, 3, 2))
    assert_agree(*pair, *arguments)
    assert gradcheck(pair[0], arguments, check_batched_grad=True)
    assert gradgradcheck(pair[0], arguments, check_batched_grad=True)


def test_inference_mode(device, pair):
    arguments = inputs(device)
    with torch.inference_mode():
        assert_close(*(function(*arguments) for function in pair))


def test_checkpointing_with_a_dispatch_mode_in_forward_alone(device, pair):
    def checkpointed(*arguments):
        with FlopCounterMode(display=False):
            return checkpoint(pair[0], *arguments, use_reentrant=False)

    assert_agree(checkpointed, pair[1], *inputs(device))


def test_compiled_autograd(device, pair):
    ours, stock = pair
    torch._dynamo.reset()
    arguments = inputs(device)
    loss = ours(*arguments).square().sum()
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="aot_eager", fullgraph=True)):
        loss.backward()
    assert_close([leaf.grad for leaf in arguments], torch.autograd.grad(stock(*arguments).square().sum(), arguments))


def test_neither_operand_is_overwritten(device):
    x, residual = (leaf.detach() for leaf in inputs(device))
    before = x.clone(), residual.clone()
    fr.norm_act_residual(x, residual[:1], torch.nn.BatchNorm1d(3).to(x), "relu")
    fr.tanh_residual(x[:1], residual)
    assert_close((x, residual), before, rtol=0, atol=0)
