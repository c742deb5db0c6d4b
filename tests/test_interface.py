import copy
import pickle

import fused_residual as fr
import pytest
import torch
import torch.nn.functional as F
from operations import STOCK, assert_agree, every_activation, every_operation, inputs
from torch import nn

BAD_OPTIONS = [
    ({"inplace": "x"}, "inplace must be"),
    ({"inplace": None}, "inplace must be"),
    ({"strategy": "fast"}, "strategy must be"),
    ({"strategy": None}, "strategy must be"),
    ({"inplace": True, "strategy": "recompute"}, "overwrites it"),
]


@pytest.mark.parametrize(("options", "message"), BAD_OPTIONS)
@pytest.mark.parametrize("activation", ["tanh", nn.Mish()], ids=str)
def test_bad_options_are_named(device, options, message, activation):
    x = torch.ones(3, device=device)
    with pytest.raises(ValueError, match=message):
        fr.FusedActResidual(activation, **options)
    with pytest.raises(ValueError, match=message):
        fr.act_residual(x, x + 1, activation, **options)
    assert x.tolist() == [1, 1, 1]


def test_bad_arguments_are_named(device):
    x = torch.ones(3, device=device)
    with pytest.raises(ValueError, match=r"unknown activation 'swish'.*silu"):
        fr.FusedActResidual("swish")
    with pytest.raises(TypeError, match="module instance"):
        fr.FusedActResidual(nn.ReLU)
    with pytest.raises(TypeError, match="norm must be a module instance"):
        fr.FusedNormActResidual(nn.BatchNorm2d, "relu")
    with pytest.raises(TypeError, match=r"norm must be a module instance.*not None"):
        fr.norm_act_residual(x, x, None, "relu")
    with pytest.raises(TypeError, match="x must be a Tensor, not list"):
        fr.norm_act_residual([1.0], x, nn.BatchNorm1d(3), "relu")
    with pytest.raises(RuntimeError, match=r"result of shape \[1\] over x of shape \[2\]"):
        fr.act_residual(x[:2], None, nn.GLU(), inplace=True)
    with pytest.raises(TypeError, match="x must be a Tensor, not list"):
        fr.tanh_residual([1.0], x)
    with pytest.raises(TypeError, match="residual must be a Tensor, not str"):
        fr.tanh_residual(x, "x")
    with pytest.raises(ValueError, match="needs a residual"):
        fr.tanh_residual(x, None, inplace="residual")
    with pytest.raises(RuntimeError, match="must match the size"):
        fr.tanh_residual(x, x[:2])
    with pytest.raises(RuntimeError, match="device"):
        fr.tanh_residual(x, x.to("meta"))


@every_activation
def test_a_name_means_the_stock_defaults(device, name):
    stock = nn.GELU("tanh") if name == "gelu_tanh" else type(STOCK[name])()
    assert_agree(fr.FusedActResidual(name), lambda x, r: stock(x) + r, *inputs(device))


@every_activation
def test_a_stock_module_takes_the_kernel(device, name):
    assert fr.FusedActResidual(STOCK[name])(*inputs(device)).grad_fn.name() == "ActResidualBackward"


def test_a_module_stays_the_owner_of_its_setting(device):
    fused = fr.FusedActResidual(nn.LeakyReLU(0.1))
    fused.activation.negative_slope = 0.5
    assert fused(torch.tensor(-2.0, device=device)).item() == -1


def test_modules_that_do_more_are_called(device):
    class Doubled(nn.Tanh):
        def forward(self, x):
            return 2 * x.tanh()

    hooked = nn.Tanh()
    hooked.register_forward_hook(lambda module, args, out: out * 3)
    for activation in (Doubled(), hooked, nn.PReLU().to(device, torch.float64), F.softplus):
        assert_agree(
            lambda x, r: fr.act_residual(x, r, activation),  # noqa: B023
            lambda x, r: activation(x) + r,  # noqa: B023
            *inputs(device),
        )


@every_operation
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda module: pickle.loads(pickle.dumps(module))])
def test_modules_survive_copying(device, operation, duplicate):
    ours, stock = operation.pair(device)
    assert_agree(duplicate(ours), stock, *inputs(device))


def test_modules_add_no_state():
    assert not fr.FusedTanhResidual().state_dict()
    assert not fr.FusedActResidual(nn.ELU()).state_dict()
    norm = nn.BatchNorm2d(2)
    assert list(fr.FusedNormActResidual(norm, "relu").state_dict()) == [f"norm.{key}" for key in norm.state_dict()]


def test_repr_shows_the_options():
    assert repr(fr.FusedTanhResidual(True)) == "FusedTanhResidual(inplace=True, strategy='auto')"
    assert repr(fr.FusedActResidual("silu", "residual", "save")) == (
        "FusedActResidual(activation='silu', inplace='residual', strategy='save')"
    )
    assert "LeakyReLU(negative_slope=0.1)" in repr(fr.FusedNormActResidual(nn.BatchNorm2d(2), nn.LeakyReLU(0.1)))


def test_a_subclass_stays_a_subclass(device):
    class Tagged(torch.Tensor):
        pass

    x, residual = inputs(device)
    out = fr.tanh_residual(x.as_subclass(Tagged), residual)
    assert type(out) is Tagged
    torch.testing.assert_close(out.as_subclass(torch.Tensor), x.tanh() + residual)
