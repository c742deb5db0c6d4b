"""Fused activation-plus-residual operations that are safe to run in place."""

from ._explain import explain
from ._extension import build_info
from ._patching import make_inplace_safe
from .functional import act_residual, norm_act_residual, tanh_residual
from .modules import FusedActResidual, FusedNormActResidual, FusedTanhResidual

__all__ = [
    "FusedActResidual",
    "FusedNormActResidual",
    "FusedTanhResidual",
    "act_residual",
    "build_info",
    "explain",
    "make_inplace_safe",
    "norm_act_residual",
    "tanh_residual",
]
