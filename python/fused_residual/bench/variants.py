"""The ways to compute `activation(x) + residual` and `activation(norm(x)) + residual`."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

import fused_residual as fr

from .cases import Forward, Variant

# The stock function, its in-place form, and its module.
ACTIVATIONS: dict[str, tuple[Forward, Forward, Callable[[], nn.Module]]] = {
    "tanh": (torch.tanh, torch.tanh_, nn.Tanh),
    "sigmoid": (torch.sigmoid, torch.sigmoid_, nn.Sigmoid),
    "relu": (torch.relu, torch.relu_, nn.ReLU),
    "leaky_relu": (F.leaky_relu, F.leaky_relu_, nn.LeakyReLU),
    "elu": (F.elu, F.elu_, nn.ELU),
    "silu": (F.silu, functools.partial(F.silu, inplace=True), nn.SiLU),
    "gelu": (F.gelu, torch.ops.aten.gelu_, nn.GELU),
    "gelu_tanh": (
        functools.partial(F.gelu, approximate="tanh"),
        functools.partial(torch.ops.aten.gelu_, approximate="tanh"),
        functools.partial(nn.GELU, approximate="tanh"),
    ),
}
MODES: dict[str, Any] = {"fused": False, "fused inplace": True, "fused residual": "residual"}
OVERWRITE_REFUSAL = "modified by an inplace operation"
# The documented 3e-3 holds for large samples of normal inputs; a few elements, or a deep model, can be further off.
COMPACT_TOLERANCE = 1e-2


def compile_statically(function: Any, fullgraph: bool = True) -> Forward:
    """Specialised to the shape, which is torch.compile at its fastest."""
    # Inductor's disk cache would serve code made for other threads, or for other vectors, which gives wrong results.
    torch.compiler.config.cache_key_tag = f"{torch.backends.cpu.get_cpu_capability()}-{torch.get_num_threads()}"
    return torch.compile(function, fullgraph=fullgraph, dynamic=False)


def compiled(variant: Variant, fullgraph: bool = True, refusal: str | None = None) -> Variant:
    ours = variant.role == "ours"
    return Variant(
        f"{variant.name} compiled" if ours else "torch.compile",
        "ours" if ours else "compiled",
        lambda: compile_statically(variant.build(), fullgraph),
        uses_compile=True,
        refusal=refusal,
    )


def eager(activation: str) -> Variant:
    function = ACTIVATIONS[activation][0]
    return Variant("eager", "eager", lambda: lambda x, residual: function(x) + residual)


def naive_inplace(activation: str) -> Variant:
    function = ACTIVATIONS[activation][1]
    return Variant(
        "naive inplace", "stock", lambda: lambda x, residual: function(x).add_(residual), refusal=OVERWRITE_REFUSAL
    )


def workarounds(activation: str) -> list[Variant]:
    """What stock PyTorch offers to those who want `+=`, or less memory, in training."""
    function = ACTIVATIONS[activation][0]
    allow_mutation = torch.autograd.graph.allow_mutation_on_saved_tensors
    return [
        Variant("clone", "stock", lambda: lambda x, residual: function(x).clone().add_(residual)),
        Variant("allow_mutation", "stock", naive_inplace(activation).build, context=allow_mutation),
        Variant(
            "checkpoint", "stock", lambda: functools.partial(checkpoint, eager(activation).build(), use_reentrant=False)
        ),
    ]


def fused(activation: str, mode: str = "fused", strategy: Any = "auto") -> Variant:
    def build() -> Forward:
        if activation == "tanh":
            return fr.FusedTanhResidual(inplace=MODES[mode], strategy=strategy)
        return fr.FusedActResidual(activation, inplace=MODES[mode], strategy=strategy)

    name = mode if strategy == "auto" else f"{mode} {strategy}"
    return Variant(name, "ours", build, tolerance=COMPACT_TOLERANCE if strategy == "compact" else 0.0)


def peers(plain: Variant) -> list[Variant]:
    return [plain, compiled(plain)]


def main_variants(activation: str) -> list[Variant]:
    return [*peers(eager(activation)), fused(activation), fused(activation, "fused inplace")]


def inference_variants(activation: str) -> list[Variant]:
    return [*peers(eager(activation)), naive_inplace(activation), *(fused(activation, mode) for mode in MODES)]


def every_variant(activation: str) -> list[Variant]:
    ours = [
        fused(activation, mode, strategy)
        for mode in MODES
        for strategy in ("auto", "save", "recompute", "compact")
        if (mode, strategy) != ("fused inplace", "recompute")
    ]
    return [*peers(eager(activation)), naive_inplace(activation), *workarounds(activation), *ours]


class Overwriting(nn.Module):
    """A user's own `+=`, which `make_inplace_safe` makes legal."""

    def __init__(self, *layers: nn.Module) -> None:
        super().__init__()
        self.body = nn.Sequential(*layers) if len(layers) > 1 else layers[0]

    def forward(self, x: Tensor, residual: Tensor) -> Tensor:
        out = self.body(x)
        out += residual
        return out


def activation_interfaces(activation: str) -> list[Variant]:
    function = Variant("fused function", "ours", lambda: lambda x, residual: fr.act_residual(x, residual, activation))
    return [
        *peers(eager(activation)),
        fused(activation),
        function,
        Variant("patched", "ours", lambda: fr.make_inplace_safe(Overwriting(ACTIVATIONS[activation][2]()))),
        compiled(Variant("fused", "ours", function.build)),
    ]


class StockNormBlock(nn.Module):
    def __init__(self, channels: int, activation: str) -> None:
        super().__init__()
        self.norm = nn.BatchNorm2d(channels)
        self.activation = activation
        self.function = ACTIVATIONS[activation][0]

    def forward(self, x: Tensor, residual: Tensor) -> Tensor:
        return self.function(self.norm(x)) + residual


class FunctionalNormBlock(StockNormBlock):
    def forward(self, x: Tensor, residual: Tensor) -> Tensor:
        return fr.norm_act_residual(x, residual, self.norm, self.activation)


def norm_variants(activation: str, channels: int) -> list[Variant]:
    return [
        *peers(Variant("eager", "eager", lambda: StockNormBlock(channels, activation))),
        Variant("fused", "ours", lambda: fr.FusedNormActResidual(nn.BatchNorm2d(channels), activation)),
    ]


def norm_interfaces(activation: str, channels: int) -> list[Variant]:
    def patched() -> Forward:
        return fr.make_inplace_safe(Overwriting(nn.BatchNorm2d(channels), ACTIVATIONS[activation][2]()))

    variants = norm_variants(activation, channels)
    return [
        *variants,
        Variant("fused function", "ours", lambda: FunctionalNormBlock(channels, activation)),
        Variant("patched", "ours", patched),
        compiled(variants[-1]),
    ]
