import math

import fused_residual as fr
import pytest
import torch
from operations import (
    STOCK,
    assert_no_worse_than_stock,
    every_activation,
    every_dtype,
    every_mode,
    fused_function,
    value_and_gradients,
)

SIXTEEN_BIT = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=["bfloat16", "float16"])


def ulps(actual, exact):
    info = torch.finfo(actual.dtype)
    binade = torch.exp2((torch.frexp(exact.abs().clamp_min(info.tiny)).exponent - 1).double())
    return (actual.double() - exact).abs() / (binade * info.eps)


def worst_tanh_ulps(bit_patterns):
    x = bit_patterns.to(torch.int32).view(torch.float32)
    actual, exact = fr.tanh_residual(x, None), x.double().tanh()
    assert torch.equal(actual.isnan(), x.isnan())
    return ulps(actual, exact).nan_to_num(0).max().item()


def every_finite_value(dtype, device):
    values = torch.arange(-(2**15), 2**15, device=device).to(torch.int16).view(dtype)
    return values[values.isfinite()]


def test_float32_tanh_is_within_3_ulp(device):
    assert worst_tanh_ulps(torch.arange(-(2**31), 2**31, 1021, device=device)) <= 3


@pytest.mark.slow
def test_every_float32_tanh_is_within_3_ulp(device):
    chunk = torch.arange(2**18, device=device)
    worst = max(worst_tanh_ulps(chunk + start) for start in range(-(2**31), 2**31, len(chunk)))
    print(f"worst error over all 2^32 inputs with {fr.build_info()['cpu_instruction_set']}: {worst:.3f} ulp")
    assert worst <= 3


def test_float64_tanh_is_within_4_ulp_of_stock(device):
    x = torch.cat([torch.randn(2**16, dtype=torch.float64, device=device) * scale for scale in (1e-9, 0.3, 1, 8)])
    assert ulps(fr.tanh_residual(x, None), x.tanh()).max() <= 4


@every_activation
@SIXTEEN_BIT
def test_every_16_bit_input_is_within_1_ulp(device, name, dtype):
    x = every_finite_value(dtype, device)
    wide = x.double()
    # Stock's formulas for these two cancel in the negative tail, even in float64.
    exact = {
        "gelu": lambda: wide * torch.special.erfc(-wide / math.sqrt(2)) / 2,
        "gelu_tanh": lambda: wide * torch.sigmoid(math.sqrt(8 / math.pi) * (wide + 0.044715 * wide**3)),
    }.get(name, lambda: STOCK[name](wide))()
    actual = fused_function(name)(x, None)
    # The CPU's exp is 0 below the normal range of float32.
    vanishing = (exact.abs() < 2e-36) & (wide < -8)
    assert ulps(actual, exact)[~vanishing].max() <= 1
    assert (actual[vanishing].double().abs() < 2e-36).all()


@SIXTEEN_BIT
def test_the_sum_is_rounded_once(device, dtype):
    x, residual = torch.randn(2, 2**14, device=device).to(dtype)
    assert torch.equal(fr.tanh_residual(x, residual), fr.tanh_residual(x.float(), residual.float()).to(dtype))


@SIXTEEN_BIT
@pytest.mark.parametrize("slope", [0.5, 0.75, 1.5, 1 + 2**-8, 1 + 2**-11, 1 / 3])
@pytest.mark.parametrize("shuffled", [False, True], ids=["sorted", "shuffled"])
def test_rounding_is_to_nearest_even(device, dtype, slope, shuffled):
    """The products include ties, overflows and denormals, with and without normal neighbours."""
    bits = torch.randperm(2**16, device=device) if shuffled else torch.arange(2**16, device=device)
    x = bits.to(torch.int16).view(dtype)
    activation = torch.nn.LeakyReLU(slope)
    torch.testing.assert_close(
        fr.act_residual(x, None, activation), activation(x.float()).to(dtype), rtol=0, atol=0, equal_nan=True
    )


@every_activation
@every_dtype
@every_mode
def test_errors_are_no_worse_than_stock(device, name, dtype, inplace, strategy):
    x, residual = (torch.randn(5003, device=device).mul(3).to(dtype).requires_grad_() for _ in range(2))
    fused = fused_function(name, inplace=inplace, strategy=strategy)

    def stock(x, residual):
        return STOCK[name](x) + residual

    ours, theirs = (value_and_gradients(f, x, residual) for f in (lambda x, r: fused(x.clone(), r.clone()), stock))
    if dtype == torch.float64:
        torch.testing.assert_close(ours, theirs, rtol=1e-14, atol=2e-14)
    else:
        assert_no_worse_than_stock(ours, theirs, value_and_gradients(stock, x.double(), residual.double()))


@pytest.mark.parametrize("strategy", ["recompute", "save"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_tanh_gradient_stays_accurate_in_saturation(device, dtype, strategy):
    x = torch.linspace(-40, 40, 4001, device=device).to(dtype).requires_grad_()
    (gradient,) = torch.autograd.grad(fr.tanh_residual(x, None, strategy=strategy).sum(), x)
    exact = x.detach().double().cosh() ** -2
    assert ((gradient - exact) / exact).abs().max() <= max(1e-6, torch.finfo(dtype).eps)


@every_activation
@every_dtype
@pytest.mark.parametrize("strategy", ["auto", "recompute"])
def test_special_values_behave_as_in_stock(device, name, dtype, strategy):
    smallest = torch.finfo(dtype).tiny * torch.finfo(dtype).eps
    specials = [0.0, -0.0, math.nan, math.inf, -math.inf, 4 * smallest, -4 * smallest, 1e4, -1e4]
    # Long enough for stock's vector code, which differs from its scalar tail at a NaN.
    x = torch.tensor(specials * 64, dtype=dtype, device=device, requires_grad=True)
    with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
        expected = value_and_gradients(STOCK[name], x)
    actual = value_and_gradients(lambda x: fused_function(name, strategy=strategy)(x, None), x)
    torch.testing.assert_close(actual, expected, equal_nan=True, atol=smallest, rtol=2 * torch.finfo(dtype).eps)
    if name == "tanh":
        assert torch.equal(actual[0][:2].signbit(), expected[0][:2].signbit())
        assert torch.equal(actual[0][5:7], x[5:7])


@pytest.mark.parametrize("strategy", ["auto", "recompute"])
def test_relu_blocks_an_infinite_gradient(device, strategy):
    x = torch.tensor([-1.0, 1.0], device=device, requires_grad=True)
    fr.act_residual(x, None, "relu", strategy=strategy).backward(torch.full_like(x, math.inf))
    assert x.grad.tolist() == [0, math.inf]
