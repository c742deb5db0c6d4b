"""Walks over the autograd graph."""

import functools
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch.autograd.graph import GradientEdge

from .records import CALL, Call, Node
from .sites import NOWHERE

Endpoint = torch.Tensor | GradientEdge

AccumulateGrad: Any = vars(torch._C._functions)["AccumulateGrad"]
UNSEEN = Call(-1, NOWHERE, "", -1)
_node_of_edge = operator.itemgetter(0)
_RAW = "_raw_saved_"


def producers(node: Node) -> list[Node]:
    return [producer for producer, _ in node.next_functions if producer is not None]


def reach(starts: Iterable[Node], step: Callable[[Node], Iterable[Node]] | None = None) -> list[Node]:
    """The starts, and every node that repeated steps lead to: by default, every node behind them."""
    nodes = list(dict.fromkeys(starts))
    seen = {None, *nodes}
    for node in nodes:
        for neighbour in step(node) if step else map(_node_of_edge, node.next_functions):
            if neighbour not in seen:
                seen.add(neighbour)
                nodes.append(neighbour)
    return nodes


def made_by(call: Call, node: Node) -> list[Node]:
    """The node, and those behind it that the same call made: one `linear` makes up to four."""
    return reach([node], lambda n: [p for p in producers(n) if p._sequence_nr() in call.sequence_numbers])


def is_opaque(node: Node) -> bool:
    """Whether the node hides its saved tensors: a C++ extension's, or an in-place operation on a view."""
    return _is_opaque_type(node.__class__)


@functools.lru_cache(maxsize=1024)
def _is_opaque_type(node_type: type) -> bool:
    return node_type.__name__ in ("CppFunction", "CopySlices")


def saved_slots(node: Node) -> tuple[str, ...]:
    return _slots_of_type(node.__class__)


@functools.lru_cache(maxsize=1024)
def _slots_of_type(node_type: type) -> tuple[str, ...]:
    return tuple(name.removeprefix(_RAW) for name in dir(node_type) if name.startswith(_RAW))


def raw_saved(node: Node, slot: str) -> list[Any]:
    raw = getattr(node, _RAW + slot)
    return [one for one in (raw if isinstance(raw, tuple) else (raw,)) if one is not None]


def saved_in(node: Node, slot: str) -> list[torch.Tensor]:
    """The tensors in a slot, without the version check, and without those that saved-tensor hooks have packed."""
    return [one.data for one in raw_saved(node, slot) if one.unpack_hook is None and one.data is not None]


def leaves(nodes: Iterable[Node]) -> Iterator[torch.Tensor]:
    return (node.variable for node in nodes if type(node) is AccumulateGrad)


def _nodes_at(endpoints: Iterable[Endpoint]) -> list[Node]:
    nodes = (end.grad_fn if isinstance(end, torch.Tensor) else getattr(end, "node", None) for end in endpoints)
    return [node for node in nodes if node is not None]


class Graph:
    """The nodes that one backward runs: those between its outputs and, if it names any, its inputs."""

    def __init__(self, outputs: Iterable[Endpoint], inputs: Sequence[Endpoint] = ()) -> None:
        self.roots = _nodes_at(outputs)
        self._reachable = self.nodes = reach(self.roots)
        if inputs:
            wanted = {id(end) for end in inputs}
            targets = _nodes_at(inputs) + [n for n in self.nodes if any(id(leaf) in wanted for leaf in leaves([n]))]
            self.nodes = reach((c for target in targets for c in self.consumers(target)), self.consumers)

    def consumers(self, node: Node) -> list[Node]:
        return self._consumers.get(node, [])

    def call(self, node: Node) -> Call:
        return self._calls.get(node, UNSEEN)

    def in_running_order(self) -> list[Node]:
        return sorted(self.nodes, key=lambda node: node._sequence_nr(), reverse=True)

    @functools.cached_property
    def _consumers(self) -> dict[Node, list[Node]]:
        consumers: dict[Node, list[Node]] = {}
        for node in self._reachable:
            for producer in producers(node):
                consumers.setdefault(producer, []).append(node)
        return consumers

    @functools.cached_property
    def _calls(self) -> dict[Node, Call]:
        labelled = {node: node.metadata[CALL] for node in self._reachable if CALL in node.metadata}
        return {inner: call for node, call in labelled.items() for inner in made_by(call, node)} | labelled
