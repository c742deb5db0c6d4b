import math

import fused_residual as fr
import pytest
import torch
from operations import (
    ONE_BIT,
    SMOOTH,
    STOCK,
    every_activation,
    every_dtype,
    fused_function,
    kept_bytes,
    value_and_gradients,
)
from torch import nn

every_smooth = pytest.mark.parametrize("name", SMOOTH)


def gradient(function, x):
    return value_and_gradients(function, x.detach().requires_grad_())[1]


def compact(name):
    return lambda x: fused_function(name, strategy="compact")(x, None)


def relative_error(actual, exact):
    return (actual.double() - exact).norm() / exact.norm()


@every_activation
@every_dtype
@pytest.mark.parametrize("inplace", [False, True, "residual"])
def test_the_result_is_unchanged(device, name, dtype, inplace):
    x, residual = torch.randn(2, 1001, device=device, dtype=dtype, requires_grad=True)
    results = (
        fused_function(name, inplace=inplace, strategy=s)(x.clone(), residual.clone()) for s in ("compact", "save")
    )
    assert torch.equal(*results)


@pytest.mark.parametrize("name", ONE_BIT)
@every_dtype
def test_one_bit_is_exact(device, name, dtype):
    x = torch.randn(37, 29, device=device, dtype=dtype).T
    assert torch.equal(gradient(compact(name), x), gradient(STOCK[name], x))


@every_smooth
@every_dtype
def test_eight_bits_are_close(device, name, dtype):
    x = torch.randn(2**17, device=device).to(dtype)
    exact = gradient(STOCK[name], x.double())
    allowed = 2 * relative_error(gradient(STOCK[name], x), exact) if dtype == torch.bfloat16 else 3e-3
    assert relative_error(gradient(compact(name), x), exact) <= allowed


@pytest.mark.parametrize("alpha", [-2.0, 0.0, 0.3, 1.0, 4.0, 16.0])
def test_the_codes_cover_any_elu(device, alpha):
    x = torch.linspace(-6, 2, 1000, device=device)
    ours = gradient(lambda x: fr.act_residual(x, None, nn.ELU(alpha), strategy="compact"), x)
    exact = gradient(nn.ELU(alpha), x)
    assert (ours - exact).abs().max() <= (max(alpha, 1) - min(alpha, 0)) / 220
    assert torch.equal(ours[x > 0], exact[x > 0])


def test_too_wide_a_range_is_refused():
    with pytest.raises(ValueError, match="range of width 16"):
        fr.FusedActResidual(nn.ELU(17.0), strategy="compact")


@every_smooth
@every_dtype
def test_zero_one_and_nan_come_through(device, name, dtype):
    x = torch.tensor([-50, {"tanh": 0}.get(name, 50), math.nan], device=device, dtype=dtype, requires_grad=True)
    compact(name)(x).sum().backward()
    assert x.grad[:2].tolist() == [0, 0 if name == "sigmoid" else 1]
    assert x.grad[2].isnan()


@every_smooth
def test_create_graph_raises(device, name):
    x = torch.randn(5, device=device, requires_grad=True)
    with pytest.raises(RuntimeError, match="create_graph=True"):
        torch.autograd.grad(compact(name)(x).sum(), x, create_graph=True)


@every_activation
def test_batched_gradients_decode_the_same_codes(device, name):
    x = torch.randn(2, 3, 5, 7, device=device).to(memory_format=torch.channels_last)
    x[0, 0, 0, 0] = math.nan
    out, batch = compact(name)(x.requires_grad_()), torch.randn(3, *x.shape, device=device)
    one_by_one = torch.stack([torch.autograd.grad(out, x, row, retain_graph=True)[0] for row in batch])
    torch.testing.assert_close(torch.autograd.grad(out, x, batch, is_grads_batched=True)[0], one_by_one, equal_nan=True)


@every_activation
@pytest.mark.parametrize("strategy", ["compact", "auto"])
def test_bytes_kept(device, name, strategy):
    x = torch.randn(8000, device=device, requires_grad=True)
    expected = 1000 if name in ONE_BIT else {"compact": 8000, "auto": 32000}[strategy]
    assert kept_bytes(lambda x: fused_function(name, strategy=strategy)(x * 2, None), x) == expected
