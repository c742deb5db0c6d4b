"""Under torch.compile, large CPU tensors keep the kernel as one node of the graph."""

import copy

import fused_residual as fr
import pytest
import torch
from operations import MODES, ONE_BIT, STOCK, Operation, Stock, assert_agree, fused_function, inputs, kept_bytes
from torch import nn
from torch.autograd import forward_ad
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

WHOLE = ["tanh", "gelu_tanh", *ONE_BIT]
SHAPE = (7, 8, 47, 51)


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch._dynamo.reset()


def whole(function, backend="aot_eager", expected=True):
    """Compiles, and checks whether the kernel is in the graph."""

    def checked(graph, examples):
        modules = [module for module in graph.modules() if isinstance(module, torch.fx.GraphModule)]
        assert any("fused_residual._compiled" in module.code for module in modules) == expected
        return torch._dynamo.lookup_backend(backend)(graph, examples)

    return torch.compile(function, fullgraph=True, backend=checked)


def large(dtype=torch.float64):
    return inputs("cpu", dtype, SHAPE)


def as_leaves(tensors):
    return [tensor.detach().requires_grad_(tensor.requires_grad) for tensor in tensors]


def stock_tanh(x, residual):
    return x.tanh() + residual


@pytest.mark.parametrize("name", WHOLE)
@pytest.mark.parametrize(("inplace", "strategy"), MODES)
def test_every_mode_matches_stock(name, inplace, strategy):
    ours, stock = Operation(name, inplace, strategy).pair("cpu")
    assert_agree(whole(ours), stock, *large())


@pytest.mark.parametrize("name", ["tanh", "relu"])
@pytest.mark.parametrize(
    "operands",
    [
        lambda x, r: (x, r[0, :, :1, :1]),
        lambda x, r: (x.transpose(1, 3), r.transpose(1, 3).contiguous()),
        lambda x, r: (x[:1].expand(SHAPE), r),
        lambda x, r: (x.float(), r),
        lambda x, r: (x.detach(), r),
        lambda x, r: (x, r.detach()),
        lambda x, r: (x, x),
    ],
    ids=["bias", "transposed", "expanded", "mixed", "constant_x", "constant_residual", "same"],
)
def test_operands_of_every_kind(name, operands):
    arguments = as_leaves(operands(*large()))
    ours = whole(fused_function(name), "inductor")
    assert_agree(ours, Operation(name).pair("cpu")[1], *arguments, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("name", ["tanh", "leaky_relu"])
def test_a_layout_that_inductor_chooses(name):
    class Net(nn.Module):
        def __init__(self, join):
            super().__init__()
            torch.manual_seed(0)
            self.join, self.layers = join, nn.ModuleList(nn.Conv2d(8, 8, 3, padding=1) for _ in range(2))

        def forward(self, x):
            for layer in self.layers:
                x = self.join(layer(x), x)
            return x

    ours, stock = Net(fr.FusedActResidual(STOCK[name], inplace=True)), Net(Operation(name).pair("cpu")[1])
    assert_agree(whole(ours.double(), "inductor"), stock.double(), large()[0])


@pytest.mark.parametrize("inplace", [True, "residual"])
def test_a_write_reaches_the_argument_which_may_then_change(inplace):
    compiled = whole(fr.FusedTanhResidual(inplace), "inductor")

    def ours(x, residual):
        x, residual = x.clone(), residual.clone()
        compiled(x, residual)
        return (x if inplace is True else residual).mul_(2)

    assert_agree(ours, lambda x, residual: stock_tanh(x, residual) * 2, *large())


@pytest.mark.parametrize(("name", "strategy", "bits"), [("relu", "auto", 1), ("tanh", "compact", 8)])
def test_codes_are_all_that_is_kept(name, strategy, bits):
    x, residual = large(torch.float32)
    ours = fused_function(name, strategy=strategy)
    compiled = whole(ours, "inductor")
    assert_agree(compiled, ours, x, residual, rtol=0, atol=0)
    assert kept_bytes(compiled, x, residual) == x.numel() * bits // 8 + x.dim()


def test_without_gradients_and_under_checkpointing():
    x, residual = large()
    with torch.inference_mode():
        assert_close(whole(fr.tanh_residual, "inductor")(x, residual), stock_tanh(x, residual))
    assert_agree(whole(lambda *pair: checkpoint(fr.tanh_residual, *pair, use_reentrant=False)), stock_tanh, *large())


def test_second_derivatives_with_a_backend_that_allows_them():
    def slope(function):
        return lambda x, r: torch.autograd.grad(function(x, r).square().sum(), x, create_graph=True)[0]

    assert_agree(slope(whole(fr.tanh_residual, "eager")), slope(stock_tanh), *large())


def norm_twins(name="silu", dtype=torch.float64, **options):
    norm = nn.BatchNorm2d(SHAPE[1], dtype=dtype, **options)
    for parameter in norm.parameters():
        nn.init.normal_(parameter)
    return fr.FusedNormActResidual(copy.deepcopy(norm), STOCK[name]), Stock(STOCK[name], norm)


def assert_same_training(compiled, ours, stock, *arguments, **tolerances):
    for _ in range(2):
        assert_agree(compiled, stock, *arguments, **tolerances)
    assert_close(ours.state_dict(), stock.state_dict(), **tolerances)


@pytest.mark.parametrize("backend", ["eager", "inductor"])
@pytest.mark.parametrize(
    "operands",
    [
        lambda x, r: (x, r),
        lambda x, r: (x.contiguous(memory_format=torch.channels_last), r),
        lambda x, r: (x.transpose(2, 3), r[0, :, :1, :1]),
        lambda x, r: (x.detach(), r.float()),
    ],
    ids=["contiguous", "channels_last", "transposed_with_bias", "constant_x_mixed"],
)
def test_the_norm_block(backend, operands):
    ours, stock = norm_twins()
    assert_same_training(whole(ours, backend), ours, stock, *as_leaves(operands(*large())))


@pytest.mark.parametrize("backend", ["eager", "inductor"])
def test_the_norm_block_with_ambiguous_channels_last_follows_eager(backend):
    ours = norm_twins()[0]
    eager = copy.deepcopy(ours)
    arguments = as_leaves(tensor.view(SHAPE[0], -1, SHAPE[1]).mT.unsqueeze(-1) for tensor in large())
    assert_same_training(whole(ours, backend), ours, eager, *arguments)


def test_the_norm_block_with_16_bit_input_is_the_eager_kernel():
    ours = norm_twins("tanh", torch.float32)[0]
    eager = copy.deepcopy(ours)
    assert_same_training(whole(ours, "inductor"), ours, eager, *large(torch.bfloat16), rtol=0, atol=0)


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_the_norm_block_tracks_statistics_without_gradients(context):
    ours, stock = norm_twins()
    arguments = large()
    with context():
        assert_close(whole(ours, "inductor")(*arguments), stock(*arguments))
    assert_close(ours.state_dict(), stock.state_dict())


def test_a_checkpointed_norm_block_follows_compiled_stock():
    def checkpointed(block):
        return lambda *pair: checkpoint(block, *pair, use_reentrant=False)

    ours, stock = norm_twins()
    compiled_stock = whole(checkpointed(stock), "inductor", expected=False)
    assert_agree(whole(checkpointed(ours), "inductor"), compiled_stock, *large())
    assert_close(ours.state_dict(), stock.state_dict())


@pytest.mark.parametrize("options", [{"affine": False}, {"track_running_stats": False}], ids=str)
def test_other_norms_take_plain_operations(options):
    ours, stock = norm_twins(**options)
    assert_same_training(whole(ours, expected=False), ours, stock, *large())


def test_a_patched_network_with_a_layout_that_inductor_chooses():
    layers = [layer for _ in range(2) for layer in (nn.Conv2d(8, 8, 3, 1, 1), nn.BatchNorm2d(8), nn.SiLU())]
    stock = nn.Sequential(*layers).double()
    ours = fr.make_inplace_safe(copy.deepcopy(stock))
    assert_same_training(whole(ours, "inductor"), ours, stock, large()[0])


def with_tangent(function):
    def derivative(x, residual):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(function(forward_ad.make_dual(x, residual), residual)).tangent

    return derivative


@pytest.mark.parametrize(
    "transform",
    [
        lambda f: torch.func.grad(lambda x, r: f(x, r).sum()),
        lambda f: lambda x, r: torch.vmap(f)(x.expand(2, *SHAPE), r.expand(2, *SHAPE)),
        with_tangent,
        lambda f: lambda x, r: f(x, r.expand(2, *SHAPE)),
        lambda f: lambda x, r: f(x, 1.5),
        lambda f: lambda x, r: f(x[0, 0], r[0, 0]),
    ],
    ids=["grad", "vmap", "forward_ad", "larger_residual", "number", "few_elements"],
)
def test_the_rest_takes_plain_operations(transform):
    x, residual = (tensor.detach() for tensor in large())
    assert_close(whole(transform(fr.tanh_residual), expected=False)(x, residual), transform(stock_tanh)(x, residual))


@pytest.mark.parametrize("strict", [False, True])
def test_export_still_needs_only_aten(strict):
    program = torch.export.export(fr.FusedTanhResidual(), tuple(large()), strict=strict)
    assert not any("fused_residual" in str(node.target) for node in program.graph.nodes)
