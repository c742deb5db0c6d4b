"""The advice for each cause, in the words of the user's own code."""

import torch

from .handover import Handover
from .names import Names
from .overwrites import BROADCAST, DECLARED, SCRIPTED, Saved
from .records import Write
from .sites import Site, fork
from .source import Holder, statement_at, text_at

_FUSED_ACTIVATIONS = ("tanh", "sigmoid", "relu", "leaky_relu", "elu", "selu", "celu")
_OUR_SAVERS = ("act_residual", "act_residual_into_")
_OUR_WRITERS = ("act_residual_", "act_residual_into_")
_LOOKUPS = ("embedding", "embedding_bag")


def forward_overwrite(saved: Saved, write: Write | None, names: Names) -> str:
    advice = [_avoid_write(saved, write, names) if write else f"{_save_a_copy(saved)}."]
    activation = saved.call.op.removesuffix("_")
    if write and write.op == "add_" and saved.is_output and activation in _FUSED_ACTIVATIONS:
        # The module carries parameters such as the slope, which a name would lose.
        argument = f'"{activation}"' if activation in _FUSED_ACTIVATIONS[:3] else "activation_module"
        advice.append(
            f"Or replace the activation and the add by `fused_residual.act_residual(x, skip, {argument})` "
            "(the module is `FusedActResidual`), whose result may be changed in place."
        )
        if write.site.library:
            advice.append("For a model that you cannot edit, call `fused_residual.make_inplace_safe(model)`.")
    if saved.call.op in _OUR_SAVERS:
        advice.append(f'Or pass `strategy="save"`{_at(saved.call.site)}, after which its input may change.')
    return " ".join(advice)


def buffer_update(saved: Saved, write: Write | None, name: str) -> str:
    if write and write.op == BROADCAST:
        return (
            "DistributedDataParallel sends the buffers to every rank at the start of each forward. Build it with "
            "`broadcast_buffers=False`, or join the batches and run one forward for each backward."
        )
    if write and write.site.library and write.site.module is None:
        return f"Move the call{_at(write.site)}, which changes the buffer, after this backward or before the forward."
    attribute = f"self.{name.rpartition('.')[2]}"
    return (
        f"{_save_a_copy(saved, attribute)}. Or rebind it instead of writing into it: put "
        f"`{attribute} = {attribute}.clone()` before the write{_at(write.site) if write else ''}."
    )


def carried_state(handover: Handover, names: Names, *, retained: bool) -> str:
    cuts = " and ".join(dict.fromkeys(_cut(holder, handover) for holder in handover.holders))
    advice = [
        f"At the end of each iteration, {cuts or f'detach the tensor made{_at(handover.made_by.site)}'}.",
        "If it should start afresh in each iteration, reset it there instead.",
        "Gradients then no longer reach earlier iterations.",
    ]
    if handover.starved:
        advice.append(
            f"The detach would stop {names.list_learners(handover.starved)} from learning, as this loss reaches "
            "them only through the carried tensor; to train them, compute it from them again in each iteration."
        )
    return " ".join(advice + _drop_retain(retained))


def stale_graph(
    saved: Saved, write: Write | None, handover: Handover | None, backward: Site, names: Names, *, retained: bool
) -> str:
    forward = _forward_line(saved.call.site, backward)
    if write is None:
        return f"Change the weights only after this backward, or run the forward{forward} again after they change."
    update = f"the update{_at(write.site)}"
    if write.site.module and not write.site.library:
        return (
            f"The forward changes this weight each time it runs. Move {update} out of the forward, to just after "
            f"the optimizer's step, or use a copy of the weight (`.clone()`){_at(saved.call.site)}."
        )
    again = f"Run the forward{forward} again after {update}, or move that update after this backward."
    if handover is None:
        return again
    return " ".join([again, _detach_option(handover, names), *_drop_retain(retained)])


def freed_graph(made: Site, earlier: Site, handover: Handover | None, backward: Site, names: Names) -> str:
    advice = (
        f"Run the forward{_forward_line(made, backward)} again for each backward, or add the losses and call "
        f"backward once{'' if earlier.path == backward.path else f', in place of the one{_at(earlier)}'}."
    )
    return f"{advice} {_detach_option(handover, names)}" if handover else advice


def silent(saved: Saved, write: Write | None, keeper: str, names: Names) -> str:
    """`keeper` is how the tensor was kept: "node", "ctx", "hooks" or "recompute"."""
    copy = _save_a_copy(saved)
    if keeper == "ctx":
        return (
            "Keep the tensor with `ctx.save_for_backward`, which PyTorch checks, not as an attribute of `ctx`. "
            + forward_overwrite(saved, write, names)
        )
    if write is None:
        if keeper == "recompute":
            return (
                "The checkpointed function gave other values when backward ran it again. Leave its inputs, weights "
                "and other state unchanged until backward has run."
            )
        return f"{copy}, or leave its memory unchanged until backward has run."
    if write.op == "numpy":
        return (
            f"The tensor shares its memory with a numpy array. Write to a copy of the array{_at(write.site)}, or "
            "make the tensor with `torch.tensor(array)`, which copies."
        )
    if "norm" in write.op and write.old_version == write.new_version:
        return f"The norm layer updates its running statistics{_at(write.site)}. {copy}, or run backward first."
    owner = names.owner(saved)
    if write.to_weight or (owner and owner.role == "parameter"):
        return f"Move the update{_at(write.site)} after this backward, or run the forward again after the update."
    if keeper == "node":
        return f"The write{_at(write.site)} bypasses PyTorch's check. Make it on a clone, or after backward. {copy}."
    return (
        f"{forward_overwrite(saved, write, names)} PyTorch raises no error here because checkpointing and "
        "saved-tensor hooks turn its check off."
    )


def _avoid_write(saved: Saved, write: Write, names: Names) -> str:
    at, op = _at(write.site), write.op
    statement = statement_at(write.site.place)
    if op in _OUR_WRITERS:
        return f"Pass `inplace=False` to the fused operation{at}."
    if op in _LOOKUPS:
        return (
            f"With `max_norm`, a lookup rescales the weight in place. Use `weight.clone()`{_at(saved.call.site)}, "
            f"or do the lookup{at} first."
        )
    if op == SCRIPTED:
        return (
            f"The write is inside the TorchScript code called{at}, whose lines cannot be seen. Use the out-of-place "
            "form there, such as `x = x + y` for `x += y`, or run it unscripted to see the line."
        )
    if op == DECLARED:
        return f"The custom Function or compiled code writes over its input{at}. Pass it a clone."
    if write.time == saved.call.time:
        return (
            f"`{op}`{at} saves an operand that shares memory with the tensor it writes to. Pass a clone of the other "
            "operand, or use the out-of-place form."
        )
    if write.keyword == "inplace":
        module = names.module_at(write.site) if write.site.library else None
        return f"Set `inplace=False` on {module}." if module else f"Pass `inplace=False` to `{op}`{at}."
    if write.keyword == "out":
        return f"Drop `out=`{at} and assign the new tensor that the call then returns."
    if write.site.library:
        return (
            f"The call{at} changes the tensor inside a library. Give that call a clone, or change the library's "
            f"line to the out-of-place form{', `x = x + skip`' if op == 'add_' else ''}."
        )
    # `x[i] += y` on a tensor is an `add_` on a view and then an item assignment, so `x[i] = x[i] + y` is no cure.
    if any(w.op == "__setitem__" and w.site.path == write.site.path for w in saved.history.since(write.time)):
        op = "__setitem__"
    elif statement and (rewritten := statement.without_augmented_assignment()):
        return f"Write `{rewritten}`{at}. That makes a new tensor, so other views of the old one keep their values."
    if statement:
        changed = statement.changed_in_place(op, through_view=write.through_view) or "x"
    else:  # no source, as under exec or a notebook's %%time
        changed = owner.name if (owner := names.owner(saved)) and owner.role == "variable" else "x"
    clone = f"`{changed} = {changed}.clone()` before the write{at}"
    if op == "__setitem__":
        return f"Put {clone}, or build the result with `torch.where`, `torch.cat` or `torch.stack`."
    # Assigning the result back to a slice would be a write in place again.
    is_direct = statement is not None and f"{changed}.{op}(" in text_at(statement.place)
    if not (is_direct and hasattr(torch.Tensor, op[:-1])):
        return f"Write into a new tensor: put {clone}."
    return f"Use `{op[:-1]}` in place of `{op}` and assign its result, or put {clone}."


def _save_a_copy(saved: Saved, name: str | None = None) -> str:
    at = _at(saved.call.site)
    if saved.is_output:
        return f"Add `.clone()` to the result{at}, so that later writes go to a copy"
    return f"Give the operation{at} a copy, with `{name or ''}.clone()`"


def _cut(holder: Holder, handover: Handover) -> str:
    name = holder.name
    if holder.is_container:
        return f"leave only detached tensors (`.detach()`) in `{name}`"
    if handover.made_by.op in ("lstm", "lstm_cell") and sum(h.place == holder.place for h in handover.holders) == 1:
        return f"run `{name} = tuple(part.detach() for part in {name})`"
    return f"run `{name} = {name}.detach()`"


def _detach_option(handover: Handover, names: Names) -> str:
    shared = f"`{handover.holders[0].name}.detach()`" if handover.holders else "a `.detach()` of the shared tensor"
    use = f"{shared} at {handover.used_at}" if handover.used_at else shared
    if not handover.starved:
        return f"If the old result is meant as a fixed target, use {use} instead: every weight still gets a gradient."
    return (
        f"Using {use} also ends the error, but would stop {names.list_learners(handover.starved)} from learning "
        "from this loss; do that only if this loss is not meant to train them."
    )


def _drop_retain(retained: bool) -> list[str]:
    return ["Once no two backward calls share a graph, remove the `retain_graph` argument."] if retained else []


def _forward_line(forward: Site, backward: Site) -> str:
    lines = fork(forward, backward)
    return f" at {lines[0]}" if lines else _at(forward)


def _at(site: Site) -> str:
    return f" at {site.place}" if site.place else ""
