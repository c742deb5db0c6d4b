"""The operations as modules. They add nothing of their own to a `state_dict`."""

from torch import Tensor, nn

from ._activations import BY_NAME, Activation, find_kernel
from ._extension import _C
from ._options import Inplace, Strategy, check_options
from .functional import act_residual, check_norm, norm_act_residual, run_kernel


class FusedActResidual(nn.Module):
    """`activation(x) + residual`; `fused_residual.act_residual` describes the arguments."""

    def __init__(self, activation: Activation, inplace: Inplace = False, strategy: Strategy = "auto") -> None:
        super().__init__()
        check_options(inplace, strategy)
        if kernel := find_kernel(activation):
            _C.check_strategy(*kernel, strategy)
        self.activation = activation
        self.inplace = inplace
        self.strategy = strategy

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        return act_residual(x, residual, self.activation, inplace=self.inplace, strategy=self.strategy)

    def extra_repr(self) -> str:
        return ", ".join([*_named(self.activation), f"inplace={self.inplace!r}", f"strategy={self.strategy!r}"])


class FusedTanhResidual(FusedActResidual):
    """`tanh(x) + residual`. With `inplace=True` it stands for `x.tanh_(); x += residual`, and backward works."""

    def __init__(self, inplace: Inplace = False, strategy: Strategy = "auto") -> None:
        super().__init__("tanh", inplace, strategy)

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        # On a small tensor, each Python call saved is a few percent of the whole.
        return run_kernel(x, residual, BY_NAME["tanh"], self.inplace, self.strategy)

    def extra_repr(self) -> str:
        return f"inplace={self.inplace!r}, strategy={self.strategy!r}"


class FusedNormActResidual(nn.Module):
    """`activation(norm(x)) + residual`; `fused_residual.norm_act_residual` describes the arguments."""

    def __init__(self, norm: nn.Module, activation: Activation) -> None:
        super().__init__()
        check_norm(norm)
        find_kernel(activation)
        self.norm = norm
        self.activation = activation

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        return norm_act_residual(x, residual, self.norm, self.activation)

    def extra_repr(self) -> str:
        return ", ".join(_named(self.activation))


def _named(activation: Activation) -> list[str]:
    """A module is already shown as a child."""
    return [] if isinstance(activation, nn.Module) else [f"activation={getattr(activation, '__name__', activation)!r}"]
