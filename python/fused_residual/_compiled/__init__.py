"""Keeps a CPU kernel whole in a torch.compile graph, where that is faster than the code Inductor would write.

Dynamo records one composite operator. A backend that runs the graph as it is gets the eager operation from it, with
every derivative. One that traces further gets the pure functions of csrc/ops/compiled.cpp.
"""

from .. import _extension  # noqa: F401  # loading it defines those functions
from .activation import act_residual
from .norm import norm_act_residual, norm_stays_whole

__all__ = ["act_residual", "norm_act_residual", "norm_stays_whole"]
