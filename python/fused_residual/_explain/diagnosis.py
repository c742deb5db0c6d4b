"""Decides what kind of mistake left a graph unable to run, and writes the finding."""

import functools
from collections.abc import Iterable

from . import cures
from .deep import Change
from .finding import Finding, Kind, Row, place_row, site_rows
from .graph import UNSEEN, Graph
from .handover import Handover, carried_handover, stale_handover
from .names import Named, Names
from .overwrites import FREED, Mismatch, Overwrite, Saved, checkpoint_input, first_freed, overwrites_in
from .records import FREED_BY, Call, Node, Write
from .sites import NOWHERE, Place, Site

_SUMMARIES: dict[Kind, str] = {
    "forward-overwrite": "an in-place write changed a tensor that backward needs",
    "stale-graph": "a weight changed between a forward and the backward through it",
    "carried-state": "a tensor kept its history from an earlier iteration",
    "buffer-update": "a module's buffer changed after it was saved for backward",
    "silent": "a saved tensor changed unnoticed, so backward used the wrong values",
}
_UNSEEN_SAVE = "the forward ran before `explain` began, on a thread that started before it, or in C++"
_UNSEEN_WRITE = (
    "the write was made before `explain` began, on a thread that started before it, or outside torch calls "
    "(in numpy, in C++, or by a backward that added to a `.grad`)"
)
_UNSEEN_BACKWARD = "the earlier backward ran before `explain` began, or is this very one, entered again by a checkpoint"
_CACHE_WRITES = ("__setitem__", "copy_", "index_copy_", "index_put_", "scatter_")


class Diagnosis:
    """The findings for one graph.

    `backward` is where its backward was called, `repeated` whether that line has run one before, and `retained`
    whether this backward or the previous one kept its graph.
    """

    def __init__(
        self, graph: Graph, backward: Site = NOWHERE, *, repeated: bool = False, retained: bool = False
    ) -> None:
        self._graph, self._backward, self._repeated, self._retained = graph, backward, repeated, retained

    def of_error(self, message: str, checkpoints: Iterable[Call]) -> list[Finding]:
        """The cause of torch's error, and then the other overwrites that backward would have met."""
        if FREED in message:
            return [self._freed(first_freed(self._graph))]
        mismatch = Mismatch.parse(message)
        overwrites = sorted(overwrites_in(self._graph), key=lambda overwrite: overwrite.mismatch != mismatch)
        if overwrites and overwrites[0].mismatch == mismatch:
            return self._findings(overwrites)
        if mismatch and (cause := checkpoint_input(self._graph, checkpoints, mismatch)):
            return self._findings([cause, *overwrites])
        return [not_found(mismatch), *self._findings(overwrites)]

    def of_graph(self) -> list[Finding]:
        return self._findings(overwrites_in(self._graph))

    @functools.cached_property
    def _names(self) -> Names:
        return Names()

    def _findings(self, overwrites: Iterable[Overwrite]) -> list[Finding]:
        distinct: dict[object, Overwrite] = {}
        for one in overwrites:
            saver, writer = one.saved.call.site, one.write.site if one.write else NOWHERE
            # One step makes every weight stale, whereas each block of a model is an overwrite of its own.
            by_module = None if one.write and one.write.to_weight else saver.module and id(saver.module())
            distinct.setdefault((saver.place, writer.place, by_module), one)
        return list(dict.fromkeys(map(self._overwritten, distinct.values())))

    def _overwritten(self, overwrite: Overwrite) -> Finding:
        node, saved, _, write = overwrite
        graph, names = self._graph, self._names
        owner = names.owner(saved)
        # A sum that a loop builds for a single backward after it is meant to keep its history.
        if (self._repeated or self._retained) and (handover := carried_handover(graph, node, self._backward)):
            cure = cures.carried_state(handover, names, retained=self._retained)
            return _finding("carried-state", saved, write, names, cure, _carrying_line(handover))
        if _is_weight_update(owner, write):
            handover = write and stale_handover(graph, node, lambda n: graph.call(n).time < write.time)
            cure = cures.stale_graph(saved, write, handover, self._backward, names, retained=self._retained)
            return _finding("stale-graph", saved, write, names, cure)
        if owner and _is_buffer_update(owner, saved, write):
            return _finding("buffer-update", saved, write, names, cures.buffer_update(saved, write, owner.name))
        return _finding("forward-overwrite", saved, write, names, cures.forward_overwrite(saved, write, names))

    def _freed(self, node: Node | None) -> Finding:
        graph, names = self._graph, self._names
        call = graph.call(node) if node else UNSEEN
        earlier: Site = node.metadata[FREED_BY] if node else NOWHERE
        rows = site_rows("shared part", call.site, self._backward, unseen=_UNSEEN_SAVE if node else _UNSEEN_BACKWARD)
        rows += site_rows("freed by", earlier, call.site, unseen=_UNSEEN_BACKWARD)
        kind: Kind
        if node and (handover := carried_handover(graph, node, self._backward)):
            kind, carried_at = "carried-state", _carrying_line(handover)
            cure = cures.carried_state(handover, names, retained=False)
        else:
            handover = stale_handover(graph, node, lambda n: FREED_BY in n.metadata) if node else None
            kind, carried_at = "stale-graph", None
            cure = cures.freed_graph(call.site, earlier, handover, self._backward, names)
        tensor = f"`{handover.holders[0].name}`" if handover and handover.holders else "the tensors saved for backward"
        if module := names.module_at(call.site):
            tensor += f", in the graph of {module}"
        summary = "an earlier backward freed a part of the graph that this one needs"
        rows += _carrying_rows(carried_at)
        return Finding(kind, tensor, call.site.place, earlier.place, carried_at, cure, summary, tuple(rows))


def silent_findings(changes: list[Change]) -> list[Finding]:
    names = Names()
    return [
        _finding("silent", saved, write, names, cures.silent(saved, write, keeper, names))
        for saved, write, keeper in changes
    ]


def _finding(
    kind: Kind, saved: Saved, write: Write | None, names: Names, cure: str, carried_at: Place | None = None
) -> Finding:
    saver, writer = saved.call.site, write.site if write else NOWHERE
    rows = (
        *site_rows("saved at", saver, writer, unseen=_UNSEEN_SAVE),
        *site_rows("overwritten at", writer, saver, unseen=_UNSEEN_WRITE, library=True),
        *_carrying_rows(carried_at),
    )
    return Finding(kind, names.describe(saved), saver.place, writer.place, carried_at, cure, _SUMMARIES[kind], rows)


def not_found(mismatch: Mismatch | None) -> Finding:
    tensor = f"a tensor of shape {list(mismatch.shape)}" if mismatch and mismatch.shape is not None else "unknown"
    rows = [Row(label, "cannot tell") for label in ("saved at", "overwritten at")]
    cure = (
        "The tensor is in no graph that can be followed from here. If the code is compiled, run it once with "
        "`TORCH_COMPILE_DISABLE=1` in the environment. Otherwise `torch.autograd.set_detect_anomaly(True)` may name "
        "the saving line; give that operation a clone."
    )
    return Finding("forward-overwrite", tensor, None, None, None, cure, "the cause cannot be found", tuple(rows))


def _is_weight_update(owner: Named | None, write: Write | None) -> bool:
    is_weight = (owner and owner.role == "parameter") or (write and write.to_weight)
    return bool(is_weight) and not (write and write.in_graph)


def _is_buffer_update(owner: Named, saved: Saved, write: Write | None) -> bool:
    if owner.role != "attribute":
        return owner.role == "buffer"
    # A plain attribute is a cache, unless it merely holds on to an activation.
    return not saved.is_output and (not owner.tensor.requires_grad or (write is not None and write.op in _CACHE_WRITES))


def _carrying_line(handover: Handover) -> Place | None:
    return handover.holders[0].place if handover.holders else handover.made_by.site.place


def _carrying_rows(place: Place | None) -> list[Row]:
    return [place_row("carried at", place)] if place else []
