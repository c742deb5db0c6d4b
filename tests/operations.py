"""The table of operations that the tests run over, and their stock twins."""

import functools
from dataclasses import dataclass

import fused_residual as fr
import pytest
import torch
from torch import nn

STOCK = {
    "tanh": nn.Tanh(),
    "sigmoid": nn.Sigmoid(),
    "relu": nn.ReLU(),
    "leaky_relu": nn.LeakyReLU(0.2),
    "elu": nn.ELU(1.5),
    "silu": nn.SiLU(),
    "gelu": nn.GELU(),
    "gelu_tanh": nn.GELU("tanh"),
}
WITHOUT_KERNEL = {"mish": nn.Mish(), "softmax": nn.Softmax(-1)}
ONE_BIT = ["relu", "leaky_relu"]
SMOOTH = [name for name in STOCK if name not in ONE_BIT]
DTYPES = [torch.float32, torch.float64, torch.bfloat16, torch.float16]
MODES = [
    (inplace, strategy)
    for inplace in (False, True, "residual")
    for strategy in ("auto", "save", "recompute")
    if (inplace, strategy) != (True, "recompute")
]
CHANNELS = 3


class Stock(nn.Module):
    def __init__(self, activation, norm):
        super().__init__()
        self.activation, self.norm = activation, norm

    def forward(self, x, residual):
        return self.activation(self.norm(x)) + residual


class Fused(nn.Module):
    """Clones what an in-place form overwrites, so that it can be called as its twin is."""

    def __init__(self, fused, inplace):
        super().__init__()
        self.fused, self.inplace = fused, inplace

    def forward(self, x, residual):
        x = x.clone() if self.inplace is True else x
        return self.fused(x, residual.clone() if self.inplace == "residual" else residual)


@dataclass(frozen=True)
class Operation:
    activation: str
    inplace: bool | str = False
    strategy: str = "auto"
    norm: str | None = None  # "train", "eval" or "batch", which tracks no statistics

    def __str__(self):
        return (
            f"{self.activation}-{self.norm}_norm" if self.norm else f"{self.activation}-{self.inplace}-{self.strategy}"
        )

    def _norm(self):
        norm = nn.BatchNorm1d(CHANNELS, track_running_stats=self.norm != "batch")
        with torch.no_grad():
            norm.weight.copy_(torch.tensor([1.25, -0.5, 0.75]))
            norm.bias.copy_(torch.tensor([0.25, 0.5, -0.125]))
        return norm

    def pair(self, device, dtype=torch.float64):
        """(ours, stock), each a module of (x, residual)."""
        activation = (STOCK | WITHOUT_KERNEL)[self.activation]
        if self.norm:
            ours, stock = fr.FusedNormActResidual(self._norm(), activation), Stock(activation, self._norm())
        else:
            ours, stock = fr.FusedActResidual(activation, self.inplace, self.strategy), Stock(activation, nn.Identity())
        return [module.to(device, dtype).train(self.norm != "eval") for module in (Fused(ours, self.inplace), stock)]


OPERATIONS = [
    *(Operation("tanh", *mode) for mode in MODES),
    *(Operation(name, inplace) for name in STOCK if name != "tanh" for inplace in (False, True, "residual")),
    Operation("relu", True, "compact"),
    Operation("mish", True),
    Operation("softmax"),
    Operation("tanh", norm="batch"),
    Operation("relu", norm="eval"),
    Operation("silu", norm="train"),
]
# For tests that take seconds each: one operation per way of keeping and writing.
REPRESENTATIVES = [
    Operation("tanh"),
    Operation("tanh", True),
    Operation("gelu", "residual"),
    Operation("leaky_relu", True),
    Operation("silu", norm="train"),
]

every_operation = pytest.mark.parametrize("operation", OPERATIONS, ids=str)
# torch.func refuses stock BatchNorm too while it updates running statistics.
every_stateless_operation = pytest.mark.parametrize("operation", [o for o in OPERATIONS if o.norm != "train"], ids=str)
representatives = pytest.mark.parametrize("operation", REPRESENTATIVES, ids=str)
every_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=lambda dtype: str(dtype)[6:])
every_mode = pytest.mark.parametrize(("inplace", "strategy"), MODES)
every_activation = pytest.mark.parametrize("name", STOCK)


def inputs(device, dtype=torch.float64, shape=(4, CHANNELS, 5)):
    return [torch.randn(shape, device=device, dtype=dtype, requires_grad=True) for _ in range(2)]


def value_and_gradients(function, *arguments):
    """Of a loss that weights every element differently, with respect to the arguments and any parameters."""
    out = function(*arguments)
    weights = torch.linspace(-1, 2, out.numel(), device=out.device).view(out.shape).bfloat16().to(out.dtype)
    leaves = [*arguments, *(function.parameters() if isinstance(function, nn.Module) else ())]
    return [out, *torch.autograd.grad(out, [leaf for leaf in leaves if leaf.requires_grad], weights)]


def assert_agree(ours, stock, *arguments, **tolerances):
    torch.testing.assert_close(
        value_and_gradients(ours, *arguments), value_and_gradients(stock, *arguments), **tolerances
    )


def fused_function(name, **options):
    return functools.partial(fr.act_residual, activation=STOCK[name], **options)


def assert_no_worse_than_stock(ours, stock, exact):
    """The one tolerance rule: against float64, at most 4 times stock's error, or than one rounding if that is more."""
    for mine, theirs, truth in zip(ours, stock, exact, strict=True):
        assert (mine.dtype, mine.shape) == (theirs.dtype, theirs.shape)
        rounding = torch.finfo(mine.dtype).eps / 2 * truth.abs().max()
        allowed = 4 * max((theirs.double() - truth).abs().max(), rounding)
        assert (mine.double() - truth).abs().max() <= allowed


def kept_bytes(function, *arguments):
    """The size of the storages saved for backward, apart from the arguments' own."""
    storages = set()

    def pack(tensor):
        storages.add(tensor.untyped_storage())
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        function(*arguments)
    return sum(storage.nbytes() for storage in storages - {argument.untyped_storage() for argument in arguments})
