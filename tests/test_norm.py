import copy

import fused_residual as fr
import pytest
import torch
from operations import (
    STOCK,
    Stock,
    assert_agree,
    assert_no_worse_than_stock,
    every_activation,
    inputs,
    kept_bytes,
    value_and_gradients,
)
from torch import nn
from torch.autograd.functional import jacobian
from torch.func import vjp
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

SHAPES = [
    (2, 1),
    (301, 3),
    (70, 40),
    (5, 3, 4),
    (3, 5, 7, 7),
    (200, 18, 7, 7),
    (2, 33, 1, 1),
    (2, 2, 91, 91),
    (37, 8, 4, 4),
    (2, 3, 4, 5, 6),
    (3, 4099),
    (5, 173, 5, 5),
]
FORMATS = {4: torch.channels_last, 5: torch.channels_last_3d}
LAYOUTS = [(shape, torch.contiguous_format) for shape in SHAPES] + [(s, FORMATS[len(s)]) for s in SHAPES if len(s) > 3]
in_both_modes = pytest.mark.parametrize("training", [True, False], ids=["train", "eval"])


def batch_norm(shape, **options):
    """With random parameters and statistics, one weight zero and the rest of both signs."""
    norm = {2: nn.BatchNorm1d, 3: nn.BatchNorm1d, 4: nn.BatchNorm2d, 5: nn.BatchNorm3d}[len(shape)](shape[1], **options)
    with torch.no_grad():
        for tensor in (norm.weight, norm.bias, norm.running_mean):
            if tensor is not None:
                tensor.normal_()
        if norm.running_var is not None:
            norm.running_var.uniform_(0.5, 2)
        if norm.weight is not None:
            norm.weight[1:2] = 0
    return norm


def twins(norm, name="silu"):
    return fr.FusedNormActResidual(norm, STOCK[name]), Stock(STOCK[name], copy.deepcopy(norm))


def assert_same_behaviour(ours, stock, *arguments):
    assert_agree(ours, stock, *arguments)
    assert_close(ours.norm.state_dict(), stock.norm.state_dict())


@every_activation
@in_both_modes
@pytest.mark.parametrize(("shape", "memory_format"), LAYOUTS, ids=str)
def test_matches_stock(device, name, training, shape, memory_format):
    ours, stock = twins(batch_norm(shape).to(device, torch.float64).train(training), name)
    x, residual = (tensor.contiguous(memory_format=memory_format) for tensor in inputs(device, shape=shape))
    assert_same_behaviour(ours, stock, x, residual)
    out = ours(x, residual)
    assert out.grad_fn.name() == "NormActResidualBackward"
    assert out.is_contiguous(memory_format=memory_format)


@every_activation
@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize(
    ("dtype", "parameter_dtype"),
    [(torch.float32,) * 2, (torch.bfloat16, torch.float32), (torch.float16, torch.float32), (torch.bfloat16,) * 2],
    ids=str,
)
@pytest.mark.parametrize("shape", [(6, 37, 9, 11), (12, 173, 5, 5)], ids=str)
def test_errors_are_no_worse_than_stock(device, name, shape, memory_format, dtype, parameter_dtype):
    ours, stock = twins(batch_norm(shape).to(device, parameter_dtype), name)
    exact = copy.deepcopy(stock).double()
    x, residual = (tensor.contiguous(memory_format=memory_format) for tensor in inputs(device, dtype, shape))
    assert_no_worse_than_stock(
        [*value_and_gradients(ours, x, residual), ours.norm.running_mean, ours.norm.running_var],
        [*value_and_gradients(stock, x, residual), stock.norm.running_mean, stock.norm.running_var],
        [*value_and_gradients(exact, x.double(), residual.double()), exact.norm.running_mean, exact.norm.running_var],
    )


@pytest.mark.parametrize(
    "options",
    [{"momentum": None}, {"momentum": 0.7, "eps": 0.1}, {"affine": False}, {"track_running_stats": False}],
    ids=str,
)
def test_options_over_several_steps(device, options):
    ours, stock = twins(batch_norm((4, 3, 5), **options).to(device, torch.float64))
    for training in (True, True, False, True):
        assert_same_behaviour(ours.train(training), stock.train(training), *inputs(device))


@pytest.mark.usefixtures("two_threads")
@pytest.mark.parametrize(
    ("shape", "memory_format"),
    [
        ((9, 16, 128, 128), torch.contiguous_format),
        ((9, 64, 91, 91), torch.contiguous_format),
        ((9, 64, 61, 61), torch.channels_last),
        ((5, 512, 29, 29), torch.channels_last),  # rows of exactly one page
        ((70, 2048, 4, 4), torch.contiguous_format),  # few rows, whose columns are shared out
        ((70, 3501, 3, 3), torch.contiguous_format),
    ],
    ids=str,
)
def test_tensors_larger_than_the_caches(device, shape, memory_format):
    arguments = (tensor.contiguous(memory_format=memory_format) for tensor in inputs(device, shape=shape))
    assert_same_behaviour(*twins(batch_norm(shape).to(device, torch.float64)), *arguments)


def test_a_parametrized_weight(device):
    ours, stock = twins(batch_norm((4, 3, 5)).to(device, torch.float64))
    for block in (ours, stock):
        nn.utils.parametrize.register_parametrization(block.norm, "weight", nn.Softplus())
    assert_same_behaviour(ours, stock, *inputs(device))


@pytest.mark.parametrize("by_class", [False, True])
def test_a_weight_that_shadows_the_parameter(device, by_class):
    norm = nn.BatchNorm1d(3).to(device, torch.float64)
    weight = torch.tensor([2.0, -1.0, 0.5], device=device, dtype=torch.float64)
    if by_class:  # as sharding libraries gather one
        norm.__class__ = type("Gathered", (nn.BatchNorm1d,), {"weight": property(lambda _: weight)})
    else:
        vars(norm)["weight"] = weight
    x = torch.randn(5, 3, device=device, dtype=torch.float64)
    assert_close(fr.norm_act_residual(x, None, norm, "tanh"), norm(x).tanh())


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_moves_the_statistics_as_stock_does(device, reentrant):
    ours, stock = (nn.BatchNorm1d(3, momentum=None).to(device, torch.float64) for _ in range(2))
    for x in torch.randn(3, 5, 3, device=device, dtype=torch.float64, requires_grad=True):
        for function in (fr.FusedNormActResidual(ours, "relu"), nn.Sequential(stock, nn.ReLU())):
            checkpoint(function, x, use_reentrant=reentrant).sum().backward()
    assert_close(ours.state_dict(), stock.state_dict())


def test_counting_a_batch_is_an_in_place_change(device):
    ours, stock = twins(batch_norm((4, 3, 5)).to(device, torch.float64))
    for block in (ours, stock):
        counter = block.norm.num_batches_tracked
        version = counter._version
        block(*inputs(device))
        assert (counter.item(), counter._version) == (1, version + 1)


def test_statistics_frozen_by_switching_tracking_off(device):
    norm = batch_norm((4, 3, 5)).to(device, torch.float64)
    norm.track_running_stats = False
    assert_same_behaviour(*twins(norm), *inputs(device))


@in_both_modes
@pytest.mark.parametrize("frozen", [["weight"], ["bias"], ["weight", "bias"], ["x"], ["x", "weight", "bias"]], ids=str)
def test_frozen_parts(device, training, frozen):
    norm = batch_norm((4, 3, 5)).to(device, torch.float64).train(training)
    x, residual = inputs(device)
    for name in frozen:
        (x if name == "x" else getattr(norm, name)).requires_grad_(False)
    assert_same_behaviour(*twins(norm), x, residual)


@pytest.mark.parametrize(
    "operands",
    [
        lambda x, residual: (x, residual[0, :, :1]),
        lambda x, residual: (x, residual.float()),
        lambda x, residual: (x, residual.contiguous(memory_format=torch.channels_last)),
        lambda x, residual: (x.transpose(2, 3), residual),
        lambda x, residual: (x[..., ::2], residual[..., 1::2]),
        lambda x, residual: (x, x),
        lambda x, residual: (x[:0], residual[:0]),
    ],
    ids=["broadcast", "promoted", "other layout", "transposed", "stepped", "shared", "empty"],
)
def test_awkward_operands(device, operands):
    shape = (4, 3, 6, 6)
    assert_same_behaviour(*twins(batch_norm(shape).to(device, torch.float64)), *operands(*inputs(device, shape=shape)))


def ambiguous_channels_last(tensor):
    """Channels-last in memory, with strides in its dimensions of size 1 from which ATen guesses the other format."""
    strides = tensor.contiguous(memory_format=FORMATS[tensor.dim()]).stride()
    strides = [1 if size == 1 else stride for size, stride in zip(tensor.shape, strides, strict=True)]
    return torch.empty_strided(tensor.shape, strides, dtype=tensor.dtype, device=tensor.device).copy_(tensor)


with_a_dimension_of_one = pytest.mark.parametrize("shape", [(4, 3, 5, 1), (1, 3, 4, 5), (2, 3, 1, 4, 5)], ids=str)


@with_a_dimension_of_one
def test_ambiguous_channels_last_is_neither_copied_nor_changed(device, shape):
    ours, stock = twins(batch_norm(shape).to(device, torch.float64))
    x, residual = inputs(device, shape=shape)
    assert_agree(lambda *pair: ours(*map(ambiguous_channels_last, pair)), stock.forward, x, residual)
    x, residual = map(ambiguous_channels_last, (x, residual))
    assert ours(x, residual).is_contiguous(memory_format=FORMATS[len(shape)])
    assert kept_bytes(ours, x, residual) < 200


@in_both_modes
@with_a_dimension_of_one
@pytest.mark.parametrize("for_x", [torch.clone, ambiguous_channels_last])
@pytest.mark.parametrize("for_gradients", [torch.clone, ambiguous_channels_last])
def test_two_derivatives_with_ambiguous_strides(device, training, shape, for_x, for_gradients):
    def derivatives(block, x, first_weights, second_weights):
        (first,) = torch.autograd.grad(block(x, torch.zeros_like(x)), x, first_weights, create_graph=True)
        return first, torch.autograd.grad(first, [x, *block.parameters()], second_weights)

    ours, stock = twins(batch_norm(shape).to(device, torch.float64).train(training))
    x, weights = inputs(device, shape=shape)[0], [tensor.detach() for tensor in inputs(device, shape=shape)]
    assert_close(derivatives(ours, for_x(x), *map(for_gradients, weights)), derivatives(stock, x, *weights))


@with_a_dimension_of_one
@pytest.mark.parametrize("for_x", [torch.clone, ambiguous_channels_last])
@pytest.mark.parametrize("for_gradient", [torch.clone, ambiguous_channels_last])
def test_torch_func_with_ambiguous_strides(device, shape, for_x, for_gradient):
    ours, stock = twins(batch_norm(shape, track_running_stats=False).to(device, torch.float64))
    (x, residual), gradient = inputs(device, shape=shape), inputs(device, shape=shape)[0]
    assert_close(vjp(ours, for_x(x), residual)[1](for_gradient(gradient)), vjp(stock, x, residual)[1](gradient))


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last], ids=str)
def test_a_vectorized_jacobian_of_images(device, memory_format):
    shape = (2, 3, 4, 2)
    pair = tuple(tensor.contiguous(memory_format=memory_format) for tensor in inputs(device, shape=shape))
    ours, stock = twins(batch_norm(shape).to(device, torch.float64))
    assert_close(jacobian(ours, pair, vectorize=True), jacobian(stock, pair))


def test_without_a_residual(device):
    ours, stock = twins(batch_norm((4, 3, 5)).to(device, torch.float64), "relu")
    assert_agree(lambda x, residual: ours(x).add_(residual), lambda x, residual: stock(x, residual), *inputs(device))


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize("shape", [(16, 5, 56, 56), (300, 8, 7, 7)], ids=str)
@pytest.mark.parametrize("outlier", [0, 300])
def test_statistics_at_a_large_mean(device, memory_format, shape, outlier):
    x = (torch.randn(shape, device=device) + 1e4).contiguous(memory_format=memory_format)
    x[0, :, 0, 0] += outlier
    norm = nn.BatchNorm2d(shape[1], momentum=1.0).to(device)
    out = fr.norm_act_residual(x, None, norm, nn.LeakyReLU(1.0))
    variance, mean = torch.var_mean(x.double(), (0, 2, 3))
    assert_close(norm.running_mean, mean.float(), rtol=1e-7, atol=0)
    assert_close(norm.running_var, variance.float(), rtol=2e-6, atol=0)
    assert_close(out.double(), nn.functional.batch_norm(x.double(), None, None, training=True), rtol=1e-5, atol=1e-3)


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize(
    "shape", [(16, 24, 28, 28), (16, 22, 81, 81), (16, 64, 96, 96), (40, 525, 3, 3), (9, 5003, 1, 1)], ids=str
)
@pytest.mark.usefixtures("two_threads")
def test_results_repeat_whatever_the_thread_count(device, memory_format, shape):
    ours, _ = twins(batch_norm(shape).to(device))
    arguments = [tensor.contiguous(memory_format=memory_format) for tensor in inputs(device, torch.float32, shape)]
    expected = value_and_gradients(ours, *arguments)
    for count in (1, 3):
        torch.set_num_threads(count)
        assert_close(value_and_gradients(ours, *arguments), expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("shape", "residual_shape", "error", "message"),
    [
        ((1, 3, 1, 1), (), ValueError, "more than 1 value per channel"),
        ((4, 3, 5), (), ValueError, "expected 4D input"),
        ((4, 2, 5, 5), (), RuntimeError, "should contain 2 elements"),
        ((4, 3, 5, 5), (7,), RuntimeError, "must match the size"),
    ],
)
def test_bad_input_leaves_the_statistics_alone(device, shape, residual_shape, error, message):
    norm = nn.BatchNorm2d(3).to(device)
    before = copy.deepcopy(norm.state_dict())
    with pytest.raises(error, match=message):
        fr.norm_act_residual(
            torch.randn(shape, device=device), torch.randn(residual_shape, device=device), norm, "relu"
        )
    assert_close(norm.state_dict(), before)


class Doubled(nn.BatchNorm1d):
    def forward(self, x):
        return 2 * super().forward(x)


def hooked():
    norm = nn.BatchNorm1d(3)
    norm.register_forward_hook(lambda module, args, out: out + 1)
    return norm


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.GroupNorm(1, 3),
        lambda: nn.LayerNorm(5),
        lambda: nn.InstanceNorm1d(3),
        lambda: Doubled(3),
        hooked,
        nn.Identity,
    ],
)
def test_any_other_norm_is_called(device, make):
    assert_same_behaviour(*twins(make().to(device, torch.float64)), *inputs(device))


def test_a_lazy_norm_initialises_and_then_fuses(device):
    ours = fr.FusedNormActResidual(nn.LazyBatchNorm1d(device=device, dtype=torch.float64), "tanh")
    x, residual = inputs(device)
    assert_close(ours(x, residual), nn.functional.batch_norm(x, None, None, training=True).tanh() + residual)
    assert ours(x, residual).grad_fn.name() == "NormActResidualBackward"


def test_convert_sync_batchnorm(device):
    ours, stock = twins(batch_norm((4, 3, 5)).to(device, torch.float64))
    ours = nn.SyncBatchNorm.convert_sync_batchnorm(ours)
    assert type(ours.norm) is nn.SyncBatchNorm
    assert_same_behaviour(ours, stock, *inputs(device))


@every_activation
def test_it_keeps_half_of_what_eager_keeps(device, name):
    shape = (8, 3, 32, 32)
    x, residual = inputs(device, torch.float32, shape)
    for module, tensors in zip(twins(batch_norm(shape).to(device), name), (1, 2), strict=True):
        kept = kept_bytes(lambda x, residual: module(x + 1, residual + 1), x, residual)  # noqa: B023
        assert 0 <= kept - tensors * x.nbytes < 100
