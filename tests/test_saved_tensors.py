"""Backward with a saved tensor that has been replaced or freed: right, or refused."""

import fused_residual as fr
import pytest
import torch
from operations import CHANNELS, Operation, inputs, value_and_gradients
from torch.autograd.graph import saved_tensors_hooks
from torch.testing import assert_close

keeping_x = pytest.mark.parametrize("operation", [Operation("tanh"), Operation("silu", norm="train")], ids=str)


@pytest.mark.parametrize(
    "operation",
    [
        Operation("tanh"),
        Operation("tanh", True),
        Operation("tanh", strategy="compact"),
        Operation("relu"),
        Operation("silu", norm="train"),
        Operation("relu", norm="eval"),
    ],
    ids=str,
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_hooks_that_hand_back_another_dtype(device, operation, dtype):
    ours, _ = operation.pair(device, dtype)
    arguments = inputs(device, dtype)
    expected = value_and_gradients(ours, *arguments)
    with saved_tensors_hooks(lambda tensor: tensor.double(), lambda tensor: tensor):
        out = ours(*arguments)
    assert_close(value_and_gradients(lambda *_: out, *arguments), expected[:3], rtol=0, atol=0)


@pytest.mark.parametrize("operation", [Operation("tanh"), Operation("relu"), Operation("silu", norm="train")], ids=str)
def test_hooks_that_hand_back_another_shape(device, operation):
    with saved_tensors_hooks(lambda tensor: tensor.flatten()[:1], lambda tensor: tensor):
        out = operation.pair(device)[0](*inputs(device))
    with pytest.raises(RuntimeError, match=r"got back one of shape \[1\]"):
        out.sum().backward()


@keeping_x
def test_x_given_other_data(device, operation):
    leaf, residual = inputs(device)
    x = leaf * 1
    out = operation.pair(device)[0](x, residual)
    x.data = x.new_zeros(1)
    with pytest.raises(RuntimeError, match=r"got back one of shape \[1\]"):
        out.sum().backward()


@keeping_x
def test_x_freed_before_backward(device, operation):
    leaf, residual = inputs(device)
    x = leaf * 1
    out = operation.pair(device)[0](x, residual)
    x.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="has been freed"):
        out.sum().backward()


def test_save_lets_x_be_freed(device):
    leaf, residual = inputs(device)
    x = leaf * 1
    out = fr.tanh_residual(x, residual, strategy="save")
    x.untyped_storage().resize_(0)
    assert_close(torch.autograd.grad(out.sum(), leaf)[0], 1 - leaf.tanh() ** 2)


@pytest.mark.parametrize("freed", [0, 1], ids=["x", "residual"])
@keeping_x
def test_a_freed_operand_is_refused(device, operation, freed):
    arguments = inputs(device)
    arguments[freed].untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="has been freed"):
        operation.pair(device)[0](*arguments)


def test_the_statistics_stay_when_x_cannot_be_saved(device):
    norm = torch.nn.BatchNorm1d(CHANNELS).to(device)
    with torch.inference_mode():
        x = torch.randn(4, CHANNELS, device=device)
    with pytest.raises(RuntimeError, match="Inference tensors cannot be saved"):
        fr.norm_act_residual(x, None, norm, "relu")
    assert_close(norm.state_dict(), torch.nn.BatchNorm1d(CHANNELS).to(device).state_dict())
