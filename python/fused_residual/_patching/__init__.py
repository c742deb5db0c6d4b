"""Makes a model's own in-place adds legal, with no edit to its source and no tracing."""

import warnings
from itertools import pairwise
from typing import Any, TypeVar

from torch import nn

from .._explain import find_overwrites
from .classes import FusedSequential, InplaceSafe, is_block, keeps_result, runs_children_in_order, swap_class
from .rehearsal import Rehearsal
from .survey import worth_swapping

Model = TypeVar("Model", bound=nn.Module)


def make_inplace_safe(model: Model, example_inputs: Any = None) -> Model:
    """Changes `model` so that its activations' results may be overwritten, as by `x += skip`, and returns it.

    Activation modules that keep their result for backward stop doing so, and a BatchNorm followed by an activation in
    an `nn.Sequential` runs as one operation. Every module stays the same object, with the same hooks and parameters.

    Args:
        example_inputs: a tensor, a tuple of arguments or a dict of keyword arguments. With them, an activation is
            changed only where that is needed, as it is for `x += activation(x)` too, or saves memory. Each overwrite
            that remains gets a warning with its line. The model's state and the random state are left as they were.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    rehearsal = None if example_inputs is None else Rehearsal(model, example_inputs)
    for module in worth_swapping(rehearsal) if rehearsal else filter(keeps_result, model.modules()):
        swap_class(module, InplaceSafe)
    for module in model.modules():
        if runs_children_in_order(module) and any(is_block(*pair) for pair in pairwise(module._modules.values())):
            swap_class(module, FusedSequential)
    if rehearsal:
        with rehearsal.leaving_no_trace():
            findings = find_overwrites(rehearsal.forward)
        for finding in findings:
            warnings.warn(f"make_inplace_safe cannot cure this overwrite:\n{finding}", stacklevel=2)
    return model
