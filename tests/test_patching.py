import contextlib
import copy
import pickle
import random
import runpy
import warnings
from pathlib import Path

import fused_residual as fr
import pytest
import torch
from operations import assert_agree, kept_bytes, value_and_gradients
from torch import nn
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


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.ReLU(), nn.Dropout())
        self.calls, self.history = 0, []
        self.register_buffer("average", torch.zeros(4))

    def forward(self, x, scale=1.0):
        self.calls += 1
        self.history.append(random.random())
        self.average = self.average + x.mean(0)
        return self.body(x.mul_(scale))


@pytest.mark.parametrize("example", [lambda x: (x, 2.0), lambda x: {"x": x, "scale": 2.0}, lambda x: (x[:, :3],)])
def test_the_example_leaves_no_trace(device, example):
    model, x = Stateful().to(device, torch.float64), rows(device)

    def state():
        return model.state_dict(), x, torch.get_rng_state(), random.getstate()[1], model.calls, len(model.history)

    before = copy.deepcopy(state())
    with contextlib.suppress(RuntimeError):  # the last example has the wrong shape
        fr.make_inplace_safe(model, example(x))
    assert_close(state(), before, rtol=0, atol=0)
    assert not any(module._forward_hooks for module in model.modules())


def test_an_overwrite_that_remains_is_reported_with_its_line(device):
    with pytest.warns(UserWarning, match=r"cannot cure(.|\n)*test_patching.py(.|\n)*out \+= x"):
        fr.make_inplace_safe(Skip(torch.tanh).to(device, torch.float64), rows(device))


def test_bad_models_are_refused():
    with pytest.raises(TypeError, match="not function"):
        fr.make_inplace_safe(rows)
    with pytest.raises(ValueError, match="lazy"):
        fr.make_inplace_safe(nn.LazyLinear(3), torch.ones(2, 2))
