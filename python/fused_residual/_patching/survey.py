"""Watches one forward pass to learn which activations are worth swapping."""

from collections import Counter, defaultdict
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._explain import returned_tensors, storage_of
from .classes import keeps_input, keeps_result, would_keep_one_bit
from .rehearsal import Rehearsal


class _Call(NamedTuple):
    kept: Tensor  # what stock autograd keeps of this call
    version: int


def worth_swapping(rehearsal: Rehearsal) -> list[nn.Module]:
    """Those whose kept tensor gets overwritten, and those that alone keep a tensor where one bit would do."""
    try:
        return _survey(rehearsal)
    except RuntimeError as error:
        if "saved tensor hooks" not in str(error):
            raise
    # The model differentiates with torch.func, which refuses the hooks, and without them would fail at an overwrite.
    return list(filter(keeps_result, rehearsal.model.modules()))


def _survey(rehearsal: Rehearsal) -> list[nn.Module]:
    calls: dict[nn.Module, list[_Call]] = defaultdict(list)
    holders: Counter[torch.UntypedStorage | None] = Counter()

    def note_call(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], result: Tensor) -> None:
        kept = torch.func.debug_unwrap(result if keeps_result(module) else (*args, *kwargs.values())[0])
        if not kept.is_inference():
            calls[module].append(_Call(kept, kept._version))

    def note_holder(tensor: Tensor) -> Tensor:
        holders[storage_of(tensor)] += 1
        return tensor.detach()

    with rehearsal.leaving_no_trace(), torch.autograd.graph.saved_tensors_hooks(note_holder, lambda tensor: tensor):
        for module in rehearsal.model.modules():
            if keeps_result(module) or keeps_input(module):
                # Leaving the rehearsal removes the hook.
                module.register_forward_hook(note_call, prepend=True, with_kwargs=True)
        for returned in returned_tensors(rehearsal.forward()):
            note_holder(returned)

    def is_worth(module: nn.Module) -> bool:
        if any(call.kept._version != call.version for call in calls[module]):
            return True
        return would_keep_one_bit(module) and any(
            call.kept.requires_grad and holders[storage_of(call.kept)] == 1 for call in calls[module]
        )

    return list(filter(is_worth, calls))
