import copy
import pickle
import runpy
import warnings
from pathlib import Path

import fused_residual as fr
import pytest
import torch
from operations import assert_agree, kept_bytes, value_and_gradients
from torch import nn
from torch.nn.modules.module import register_module_forward_hook
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close

CASES = Path(__file__).parent / "explain" / "cases"


class OutOfPlaceAdd(TorchFunctionMode):
    """Corrects an unedited model: its `x += y` becomes `x = x + y`."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        corrected = function in (torch.Tensor.add_, torch.Tensor.__iadd__) and args[0].is_floating_point()
        return (torch.add if corrected else function)(*args, **(kwargs or {}))


def assert_cured(model, x, example):
    twin = copy.deepcopy(model)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        value_and_gradients(copy.deepcopy(model), x)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert fr.make_inplace_safe(model, x if example else None) is model
    with OutOfPlaceAdd():
        expected = value_and_gradients(twin, x)
    assert_close(value_and_gradients(model, x), expected)
    assert_close(model.state_dict(), twin.state_dict())


with_and_without_example = pytest.mark.parametrize("example", [False, True], ids=["blind", "example"])


class Skip(nn.Module):
    def __init__(self, activation):
        super().__init__()
        self.linear, self.activation = nn.Linear(4, 4), activation

    def forward(self, x):
        out = self.activation(self.linear(x))
        out += x
        return out


def rows(device):
    return torch.randn(6, 4, device=device, dtype=torch.float64)


@with_and_without_example
@pytest.mark.parametrize(
    "activation",
    [
        nn.ReLU(),
        nn.ReLU(True),
        nn.Tanh(),
        nn.Sigmoid(),
        nn.LeakyReLU(0.1, True),
        nn.ELU(0.5, True),
        nn.SELU(True),
        nn.CELU(2.0, True),
        nn.Softmax(1),
        nn.LogSoftmax(1),
        nn.Sequential(nn.BatchNorm1d(4), nn.ReLU(True)),
    ],
    ids=str,
)
def test_every_activation_that_keeps_its_result(device, activation, example):
    assert_cured(Skip(copy.deepcopy(activation)).to(device, torch.float64), rows(device), example)


class PreActivation(Skip):
    def forward(self, x):
        x = self.linear(x)
        x += self.activation(x)
        return x


@pytest.mark.parametrize(
    "activation", [nn.SiLU(), nn.GELU(), nn.ELU(), nn.LeakyReLU(), nn.PReLU(), nn.Mish(), nn.ReLU6()], ids=str
)
def test_an_example_shows_an_activation_whose_input_is_overwritten(device, activation):
    assert_cured(PreActivation(copy.deepcopy(activation)).to(device, torch.float64), rows(device), example=True)


@with_and_without_example
@pytest.mark.parametrize("dimensions", [2, 3])
@pytest.mark.parametrize("normalization", [None, "batch"])
@pytest.mark.parametrize("activation", ["ReLU", "Tanh"])
def test_the_unet_package(device, activation, normalization, dimensions, example):
    unet = pytest.importorskip("unet")
    model = unet.UNet(
        dimensions=dimensions,
        num_encoding_blocks=3,
        out_channels_first_layer=4,
        normalization=normalization,
        activation=activation,
        residual=True,
        padding=1,
        upsampling_type="conv",
    )
    x = torch.randn(2, 1, *[8] * dimensions, device=device, dtype=torch.float64)
    assert_cured(model.to(device, torch.float64), x, example)


@with_and_without_example
@pytest.mark.parametrize("case", ["s0_hourglass.py", "s2_segmenter.py"])
def test_the_models_of_two_reports(device, case, example):
    with OutOfPlaceAdd():
        model = runpy.run_path(str(CASES / case))["net"]
    assert_cured(model.to(device, torch.float64), torch.rand(2, 1, 8, 8, device=device, dtype=torch.float64), example)


class ConvBlock(nn.Sequential):
    def __init__(self, width):
        super().__init__(nn.Linear(width, width), nn.BatchNorm1d(width), nn.SiLU(True))


class Awkward(nn.Module):
    """Legal in stock PyTorch, in ways that a patcher could break."""

    def __init__(self):
        super().__init__()
        self.shared = nn.ReLU()
        self.body = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), self.shared, nn.Linear(4, 4), self.shared)
        self.block = ConvBlock(4)
        self.for_effect, self.squash = nn.ReLU(inplace=True), nn.Tanh()

    def forward(self, x):
        x = self.body[:2](x) + self.body[1:](x) + self.body(x)
        for layer in self.block:
            x = layer(x)
        x = self.block(x) - 0.1
        self.for_effect(x)
        later = x * 2
        squashed = self.squash(later)
        later.zero_()
        return squashed + later + (1 if self.training else 2)


@pytest.fixture(params=[False, True], ids=["blind", "example"])
def patched_and_stock(request, device):
    stock = Awkward().to(device, torch.float64)
    return fr.make_inplace_safe(copy.deepcopy(stock), rows(device) if request.param else None), stock


def test_a_working_model_gives_the_same_results(device, patched_and_stock):
    patched, stock = patched_and_stock
    for training in (True, False, True):
        assert_agree(patched.train(training), stock.train(training), rows(device))
    assert_close(patched.state_dict(), stock.state_dict())
    assert list(patched.state_dict()) == list(stock.state_dict())


@pytest.mark.parametrize(
    "duplicate",
    [
        copy.deepcopy,
        lambda model: pickle.loads(pickle.dumps(model)),
        torch.fx.symbolic_trace,
        lambda model: torch.compile(model, fullgraph=True, backend="aot_eager"),
    ],
    ids=["deepcopy", "pickle", "fx", "compile"],
)
def test_a_patched_model_survives(device, duplicate):
    stock = nn.Sequential(Skip(nn.Tanh()), ConvBlock(4), Skip(ConvBlock(4))).to(device, torch.float64)
    patched = duplicate(fr.make_inplace_safe(copy.deepcopy(stock)))
    x = rows(device)
    with OutOfPlaceAdd():
        expected = value_and_gradients(stock, x)
    assert_close(value_and_gradients(patched, x), expected)


def test_an_awkward_model_compiles(device, patched_and_stock):
    patched, stock = patched_and_stock
    assert_agree(torch.compile(patched, backend="aot_eager"), stock, rows(device))


def test_objects_keep_their_identity_and_a_second_pass_changes_nothing(device):
    model = Awkward().to(device, torch.float64)
    before = [*model.modules(), *model.parameters(), *model.buffers()]
    classes = [type(module) for module in fr.make_inplace_safe(model).modules()]
    fr.make_inplace_safe(fr.make_inplace_safe(model), rows(device))
    assert classes == [type(module) for module in model.modules()]
    assert list(map(id, before)) == list(map(id, [*model.modules(), *model.parameters(), *model.buffers()]))
    assert isinstance(model.shared, nn.ReLU) and isinstance(model.block, ConvBlock)


@pytest.mark.parametrize("position", [1, 2])
@pytest.mark.parametrize("hook_first", [False, True])
def test_hooks_inside_a_block_still_run(device, position, hook_first):
    stock = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Tanh()).to(device, torch.float64)
    patched = copy.deepcopy(stock)
    if not hook_first:
        fr.make_inplace_safe(patched)
    for model in (stock, patched):
        model[position].register_forward_hook(lambda module, args, out: out * 3)
    assert_agree(fr.make_inplace_safe(patched, rows(device)), stock, rows(device))


def test_global_hooks_see_the_modules_of_a_block(device, patched_and_stock):
    with register_module_forward_hook(lambda module, args, out: out * 1.5):
        assert_agree(*patched_and_stock, rows(device))


@pytest.mark.parametrize("position", [0, 1])
def test_a_module_with_its_own_call_is_called(device, position):
    stock = nn.Sequential(nn.BatchNorm1d(4), nn.ReLU()).to(device, torch.float64)

    class Doubled(type(stock[position])):
        def __call__(self, x):
            return 2 * super().__call__(x)

    stock[position].__class__ = Doubled
    assert_agree(fr.make_inplace_safe(copy.deepcopy(stock)), stock, rows(device))


@pytest.mark.parametrize("kind", [nn.Tanh, nn.Sigmoid, nn.Softmax2d, nn.ReLU, nn.SELU])
def test_an_inplace_attribute_means_what_it_means_to_stock(device, kind):
    stock = kind()
    stock.inplace = True  # as a loop over all of a model's modules leaves it
    x = rows(device)[None]
    ours, theirs = x.clone(), x.clone()
    assert_close((fr.make_inplace_safe(copy.deepcopy(stock))(ours), ours), (stock(theirs), theirs))


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no jit.script")
@with_and_without_example
def test_scripted_parts_are_left_as_they_are(device, example):
    scripted = [torch.jit.script(part) for part in (nn.BatchNorm1d(4), nn.ReLU(), nn.Sequential(nn.Linear(4, 4)))]
    model = nn.Sequential(*scripted, Skip(nn.Tanh())).to(device, torch.float64)
    x = rows(device)
    with OutOfPlaceAdd():
        expected = value_and_gradients(model, x)
    assert_close(value_and_gradients(fr.make_inplace_safe(model, x if example else None), x), expected)


class Differentiating(nn.Module):
    """May take derivatives in its forward, as a physics-informed network does."""

    def __init__(self, transform):
        super().__init__()
        self.body, self.transform = nn.Sequential(Skip(nn.Tanh()), nn.ReLU()), transform

    def forward(self, x):
        return self.transform(self.body)(x)


def with_autograd(body):
    def derivative(x):
        x = x.detach().requires_grad_()
        return torch.autograd.grad(body(x).square().sum(), x, create_graph=True)[0]

    return derivative


@pytest.mark.parametrize(
    "transform",
    [with_autograd, torch.func.vmap, lambda body: torch.func.vmap(torch.func.jacrev(body))],
    ids=["autograd", "vmap", "jacrev"],
)
def test_a_model_that_transforms_its_body(device, transform):
    assert_cured(Differentiating(transform).to(device, torch.float64), rows(device), example=True)


def test_a_norm_and_its_activation_run_as_one_block(device, patched_and_stock):
    patched, stock = patched_and_stock
    assert patched.block(rows(device)).grad_fn.name() == "NormActResidualBackward"
    converted = nn.SyncBatchNorm.convert_sync_batchnorm(patched)
    assert_agree(converted.block, stock.block, rows(device))


def test_with_an_example_only_useful_swaps_are_made(device):
    model = nn.Sequential(
        nn.Linear(4, 4), nn.Tanh(),  # harmless, and the next layer keeps the result anyway
        nn.Linear(4, 4), nn.ReLU(),
        Skip(nn.Sigmoid()),  # overwritten
        nn.ReLU(), nn.Dropout(), nn.LeakyReLU(), nn.Linear(4, 4),  # both alone keep a tensor
        nn.SiLU(), Skip(nn.SiLU(True)), Skip(nn.PReLU()),  # nothing that these keep is overwritten
    ).to(device, torch.float64)  # fmt: skip
    fr.make_inplace_safe(model, rows(device))
    assert [name for name, module in model.named_modules() if "InplaceSafe" in repr(type(module))] == [
        "4.activation",
        "5",
        "7",
    ]


def test_swapping_to_save_memory_saves_memory(device):
    model = nn.Sequential(nn.Linear(64, 64), nn.LeakyReLU(), nn.Linear(64, 64)).to(device)
    x = torch.randn(512, 64, device=device)
    before = kept_bytes(model, x)
    assert kept_bytes(fr.make_inplace_safe(model, x), x) == before - x.nbytes + x.numel() // 8


@pytest.mark.parametrize(
    "wrap", [lambda out: out, lambda out: {"policy": torch.distributions.Normal(out, 1)}], ids=["tensor", "object"]
)
def test_an_overwrite_that_remains_is_reported_with_its_line(device, wrap):
    model = Skip(torch.tanh).to(device, torch.float64)
    model.register_forward_hook(lambda module, args, out: wrap(out))
    with pytest.warns(UserWarning, match=r"cannot cure(.|\n)*test_patching.py(.|\n)*out \+= x"):
        fr.make_inplace_safe(model, rows(device))


def test_bad_models_are_refused():
    with pytest.raises(TypeError, match="not function"):
        fr.make_inplace_safe(rows)
    with pytest.raises(ValueError, match="lazy"):
        fr.make_inplace_safe(nn.LazyLinear(3), torch.ones(2, 2))
