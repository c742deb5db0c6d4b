"""Shapes, strides and dtypes: whatever stock accepts gives stock's result, laid out as stock lays it out."""

import itertools

import fused_residual as fr
import pytest
import torch
from operations import DTYPES, STOCK, assert_agree, every_dtype, fused_function, value_and_gradients

LAYOUTS = {
    "contiguous": lambda make, n, c, h, w: make(n, c, h, w),
    "channels_last": lambda make, n, c, h, w: make(n, c, h, w).contiguous(memory_format=torch.channels_last),
    "transposed": lambda make, n, c, h, w: make(w, h, c, n).permute(3, 2, 1, 0),
    "stepped": lambda make, n, c, h, w: make(n, c, h, 2 * w)[..., ::2],
    "cropped": lambda make, n, c, h, w: make(n, c + 1, h, w + 3)[:, 1:, :, 2:-1],
    "misaligned": lambda make, n, c, h, w: make(n * c * h * w + 1)[1:].view(n, c, h, w),
    "expanded": lambda make, n, c, h, w: make(n, 1, h, w).expand(n, c, h, w),
}
KEEPS = [("tanh", "recompute"), ("tanh", "save"), ("leaky_relu", "auto")]
every_keep = pytest.mark.parametrize(("name", "strategy"), KEEPS)


def maker(device, dtype=torch.float32):
    return lambda *shape: torch.randn(shape, device=device).to(dtype)


def twin(name):
    return lambda x, residual: STOCK[name](x) + residual


@every_keep
@pytest.mark.parametrize("shape", [(2, 3, 5, 7), (3, 1, 4, 1), (1, 4, 1, 1), (2, 5, 41, 67)], ids=str)
def test_every_pair_of_layouts(device, name, strategy, shape):
    fused = fused_function(name, strategy=strategy)
    for first, second in itertools.product(LAYOUTS.values(), repeat=2):
        x, residual = (layout(maker(device), *shape).requires_grad_() for layout in (first, second))
        assert_agree(fused, twin(name), x, residual)
        assert fused(x, residual).stride() == twin(name)(x, residual).stride()


@every_keep
@pytest.mark.parametrize("layout", LAYOUTS)
def test_gradients_in_any_layout(device, name, strategy, layout):
    x = LAYOUTS["channels_last"](maker(device), 2, 5, 41, 67).requires_grad_()
    for grad in (LAYOUTS[layout](maker(device), *x.shape), maker(device)().expand_as(x)):
        ours = torch.autograd.grad(fused_function(name, strategy=strategy)(x, None), x, grad)
        torch.testing.assert_close(ours, torch.autograd.grad(STOCK[name](x), x, grad))


@pytest.mark.parametrize("inplace", [True, "residual"])
@every_dtype
def test_in_place_writes_exactly_the_target(device, inplace, dtype):
    targets = [layout for name, layout in LAYOUTS.items() if name != "expanded"]
    for target_layout, other_layout in itertools.product(targets, LAYOUTS.values()):
        target, other = (layout(maker(device, dtype), 2, 5, 13, 37) for layout in (target_layout, other_layout))
        x, residual = (target, other) if inplace is True else (other, target)
        base = target if target._base is None else target._base
        expected = base.clone()
        expected.as_strided(target.shape, target.stride(), target.storage_offset()).copy_(fr.tanh_residual(x, residual))
        assert fr.tanh_residual(x, residual, inplace=inplace) is target
        assert torch.equal(base, expected)


def assert_layout_changes_no_bit(name, x, residual, grad):
    def run(x, residual, grad):
        leaf = x.detach().requires_grad_()
        out = fr.act_residual(leaf, residual, name)
        return torch.stack([out, *torch.autograd.grad(out, leaf, grad)])

    expected = run(x.contiguous(), residual.contiguous(), grad.contiguous())
    assert torch.equal(run(x, residual, grad), expected)
    target = torch.empty_like(residual).copy_(residual)
    assert torch.equal(fr.act_residual(x, target, name, inplace="residual"), expected[0])


@pytest.mark.usefixtures("two_threads")
@every_dtype
@pytest.mark.parametrize("name", ["tanh", "leaky_relu"])
def test_transposed_operands_around_the_squares_and_bands(device, name, dtype):
    sides = itertools.product([2, 3, 4, 7, 8, 9, 16, 17, 35], repeat=2)
    for shape in [*((3, *pair) for pair in sides), (3, 37, 1031), (3, 1031, 37), (1, 17, 66_001)]:
        x, residual, grad = maker(device, dtype)(3, *shape)
        assert_layout_changes_no_bit(name, x, residual.mT.contiguous().mT, grad.mT.contiguous().mT)


@every_dtype
def test_cropped_and_repeated_rows_of_every_short_width(device, dtype):
    make = maker(device, dtype)
    for width in range(1, 70):
        cropped, repeated = make(45, width + 2)[:, 1:-1], make(45, 1).expand(45, width)
        assert_layout_changes_no_bit("leaky_relu", make(45, width), cropped, repeated)


@every_dtype
@pytest.mark.parametrize("name", ["tanh", "leaky_relu"])
def test_slices_whose_rows_hold_whole_vectors(device, name, dtype):
    make = maker(device, dtype)
    for width, margin, start in itertools.product([2, 4, 8, 24], [8, 10, 12, 13], [0, 4, 8]):
        x, residual, grad = make(3, 5, 9, width + margin)[:, :, 2:, start : start + width]
        assert_layout_changes_no_bit(name, x, residual, grad)
        assert_layout_changes_no_bit(name, x, residual[:1, :1].expand_as(x), grad[..., :1].expand_as(x))
        expected = fr.act_residual(x.contiguous(), residual.contiguous(), name)
        assert torch.equal(fr.act_residual(x, residual.contiguous(), name, inplace=True), expected)


def test_channels_last_3d(device):
    x, residual = (maker(device)(2, 3, 4, 5, 6).to(memory_format=torch.channels_last_3d).requires_grad_() for _ in "xr")
    assert_agree(fr.tanh_residual, twin("tanh"), x, residual)
    assert fr.tanh_residual(x, residual).stride() == x.stride()


@every_keep
@every_dtype
def test_every_length_around_the_tails_and_thresholds(device, name, strategy, dtype):
    x, residual, grad = maker(device, dtype)(3, 40_000)
    fused = fused_function(name, strategy=strategy)

    def run(length):
        leaf = x[:length].clone().requires_grad_()
        out = fused(leaf, residual[:length])
        return torch.stack([out, *torch.autograd.grad(out, leaf, grad[:length])])

    whole = run(len(x))
    for length in [*range(70), 2047, 2049, 6143, 6145, 6177, 16383, 16417]:
        assert torch.equal(run(length), whole[:, :length])


@pytest.mark.usefixtures("two_threads")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("inplace", "offset"), [(False, 0), (True, 0), (True, 1), ("residual", 0)])
def test_a_result_larger_than_the_caches_equals_its_parts(device, dtype, inplace, offset):
    length = 2**24 // dtype.itemsize + 77
    tensors = [torch.randn(length + offset, device=device, dtype=dtype) for _ in range(3)]

    def run(x, residual, grad):
        leaf = x.clone().requires_grad_()
        out = fr.tanh_residual(leaf.clone()[offset:], residual.clone()[offset:], inplace=inplace)
        return torch.stack([out, torch.autograd.grad(out, leaf, grad[offset:])[0][offset:]])

    parts = [run(*(t[start : start + 2**20 + offset] for t in tensors)) for start in range(0, length, 2**20)]
    assert torch.equal(run(*tensors), torch.cat(parts, dim=1))


@every_keep
@pytest.mark.parametrize(
    "shapes",
    [
        ((4, 3, 5), (3, 1)),
        ((4, 700), (700,)),
        ((4, 3), ()),
        ((), (4, 3)),
        ((4, 1), (1, 3)),
        ((3,), (1, 3)),
        ((), ()),
        ((0, 3), (3,)),
        ((2, 0), (2, 0)),
        ((1,), (0,)),
        ((2,) * 13, (2,) * 13),
    ],
    ids=str,
)
def test_broadcasting(device, name, strategy, shapes):
    x, residual = (maker(device, torch.float64)(*shape).requires_grad_() for shape in shapes)
    assert_agree(fused_function(name, strategy=strategy), twin(name), x, residual)


@every_keep
@pytest.mark.parametrize("shapes", [((37, 5), (37, 5)), ((37, 5), ()), ((), (37, 5)), ((5,), (37, 5))], ids=str)
def test_type_promotion(device, name, strategy, shapes):
    for dtypes in itertools.product(DTYPES, [*DTYPES, torch.int64, torch.bool]):
        x, residual = (
            maker(device, dtype)(*shape).requires_grad_(dtype.is_floating_point)
            for dtype, shape in zip(dtypes, shapes, strict=True)
        )
        ours = value_and_gradients(fused_function(name, strategy=strategy), x, residual)
        coarsest = max(torch.finfo(dtype).eps for dtype in dtypes if dtype.is_floating_point)
        torch.testing.assert_close(
            ours, value_and_gradients(twin(name), x, residual), rtol=8 * coarsest, atol=8 * coarsest
        )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("x_shape", [(3, 1, 4, 5), (1, 1, 4, 1), (3, 2, 1, 5)], ids=str)
def test_a_broadcast_x_gets_stocks_strides(device, dtype, x_shape):
    for first, second in itertools.product(LAYOUTS.values(), repeat=2):
        x, residual = first(maker(device), *x_shape), second(maker(device, dtype), 3, 2, 4, 5)
        ours, stock = fr.tanh_residual(x, residual), x.tanh() + residual
        torch.testing.assert_close(ours, stock, check_stride=True)


@pytest.mark.parametrize("inplace", [True, "residual"])
@pytest.mark.parametrize("dtypes", list(itertools.permutations(DTYPES[:3], 2)), ids=str)
def test_in_place_keeps_the_dtype_of_the_target(device, inplace, dtypes):
    x, residual = (maker(device, dtype)(1001).requires_grad_() for dtype in dtypes)
    dtype = dtypes[inplace == "residual"]
    assert_agree(
        lambda x, residual: fr.tanh_residual(x.clone(), residual.clone(), inplace=inplace),
        lambda x, residual: (x.double().tanh() + residual).to(dtype),
        *(x, residual),
        rtol=8e-3 if torch.bfloat16 in dtypes else 1e-6,
        atol=1e-6,
    )


def test_a_small_x_adds_into_a_large_residual(device):
    x, residual = maker(device)(5).requires_grad_(), maker(device)(4, 5).requires_grad_()
    assert_agree(lambda x, r: fr.tanh_residual(x, r.clone(), inplace="residual"), twin("tanh"), x, residual)


@pytest.mark.parametrize("dtype", [torch.int32, torch.bool, torch.complex64], ids=str)
def test_dtypes_without_a_kernel(device, dtype):
    x, residual = maker(device, dtype)(6), maker(device)(6)
    torch.testing.assert_close(fr.tanh_residual(x, residual), x.tanh() + residual)


@pytest.mark.parametrize("residual", [2, 0.5, torch.tensor(0.5)], ids=["int", "float", "host tensor"])
@pytest.mark.parametrize("inplace", [False, True])
def test_a_number_as_the_residual(device, residual, inplace):
    x = maker(device)(6).requires_grad_()
    assert_agree(lambda x: fr.tanh_residual(x.clone(), residual, inplace=inplace), lambda x: x.tanh() + residual, x)


@every_dtype
@pytest.mark.parametrize("number", [1, True, -0.1, 70_000.0, 1e300, float("nan")])
def test_a_number_takes_the_cpu_kernel_and_is_rounded_with_the_sum(dtype, number):
    x = maker("cpu", dtype)(301).requires_grad_()
    out = fr.act_residual(x, number, "elu")
    assert out.grad_fn.name() == "ActResidualBackward"
    expected = fr.act_residual(x.to(torch.promote_types(dtype, torch.float32)), None, "elu") + number
    torch.testing.assert_close(out, expected.to(dtype), rtol=0, atol=0, equal_nan=True)
    assert fr.act_residual(x[0], number, "elu").dtype == dtype


def test_a_lazily_negated_view(device):
    x = torch.randn(6, dtype=torch.complex64, device=device).conj().imag
    torch.testing.assert_close(fr.tanh_residual(x, x), x.tanh() + x)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["tanh", "relu"])
def test_more_than_2_to_the_31_elements(device, name):
    pattern = maker(device, torch.bfloat16)(1009).requires_grad_()
    repeats = 2**31 // len(pattern) + 2
    residual = torch.ones((), device=device, dtype=torch.bfloat16)
    leaf = pattern.detach().repeat(repeats).requires_grad_()
    out = fused_function(name, inplace=True)(leaf.clone(), residual)
    (gradient,) = torch.autograd.grad(out, leaf, residual.expand_as(out))
    small = fused_function(name)(pattern, residual)
    for large, expected in ((out, small), (gradient, *torch.autograd.grad(small.sum(), pattern))):
        assert all(
            torch.equal(rows, expected.expand_as(rows)) for rows in large.detach().view(repeats, -1).split(2**16)
        )
