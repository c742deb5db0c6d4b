"""Finds the tensors through which a new part of the graph leads into an old part, and who holds them."""

import dataclasses
from collections.abc import Callable

import torch

from .graph import UNSEEN, Graph, leaves, producers, reach
from .records import Call, Node
from .sites import Place, Site, fork, within
from .source import Holder, statement_at, statements_of

Edge = tuple[Node, Node]  # consumer, producer


@dataclasses.dataclass(frozen=True)
class Handover:
    made_by: Call
    used_at: Place | None
    holders: list[Holder]  # those of the tensor that leads to the failing node come first
    starved: list[torch.Tensor]  # the leaves that only the old part gives a gradient to


def carried_handover(graph: Graph, failing: Node, backward: Site) -> Handover | None:
    """Where an earlier iteration hands a tensor to this one: a backward ran in between, and the same code ran again."""
    age = graph.call(failing).backwards_before
    edges = _edges_into(graph, lambda call: call.backwards_before <= age)
    calls = {node: graph.call(node) for node in graph.nodes}
    repeated = {within(call.site, backward) for call in calls.values() if call.backwards_before > age}
    ran_again = [
        node
        for node, call in calls.items()
        if call.backwards_before <= age
        and any(
            Site(call.site.stack[:depth], call.site.library, None) in repeated
            for depth in range(len(call.site.stack) + 1)
        )
    ]
    recurring = set(reach(ran_again, graph.consumers))
    edges = [edge for edge in edges if edge[1] in recurring or _used_above_its_making(graph, edge)]
    fatal = _leading_to(graph, failing, edges)
    if not fatal:
        return None
    ordered = [_past_loop_tail(graph, edge, backward) for edge in dict.fromkeys(fatal + edges)]
    pairs = [(graph.call(consumer), graph.call(producer)) for consumer, producer in ordered]
    sites = {(used.site.path, made.site.path): (used.site, made) for used, made in pairs}
    holders = [holder for used, made in sites.values() for holder in _carriers(made, used, backward)]
    return Handover(pairs[0][1], pairs[0][0].site.place, list(dict.fromkeys(holders)), _starved(graph, edges))


def stale_handover(graph: Graph, failing: Node, is_old: Callable[[Node], bool]) -> Handover | None:
    """Where the new part of the graph uses a result of the old part, unless the whole graph is old."""
    edges = [(node, old) for node in graph.nodes if not is_old(node) for old in producers(node) if is_old(old)]
    edges = _leading_to(graph, failing, edges)
    if not edges:
        return None
    used, made = map(graph.call, edges[0])
    # The variable that passes the tensor on belongs to the innermost function that both sites are in.
    made_at, used_at = fork(made.site, used.site) or (None, None)
    maker, user = statement_at(made_at), statement_at(used_at)
    held = [holder for holder in maker.holders() if holder.name in user.reads()] if maker and user else []
    return Handover(made, used_at if held else used.site.place, held[:1], _starved(graph, edges))


def _edges_into(graph: Graph, is_old: Callable[[Call], bool]) -> list[Edge]:
    new = [node for node in graph.nodes if not is_old(graph.call(node))]
    edges = [(node, producer) for node in new for producer in producers(node)]
    return [edge for edge in edges if graph.call(edge[1]) is not UNSEEN and is_old(graph.call(edge[1]))]


def _used_above_its_making(graph: Graph, edge: Edge) -> bool:
    """Only a loop can bring a tensor to a line above the one that made it."""
    lines = fork(graph.call(edge[0]).site, graph.call(edge[1]).site)
    return lines is not None and lines[0].file == lines[1].file and lines[0].line < lines[1].line


def _leading_to(graph: Graph, failing: Node, edges: list[Edge]) -> list[Edge]:
    """The edges behind which the failing node lies, that of the newest tensor first."""
    downstream = set(reach([failing], graph.consumers))
    return sorted((edge for edge in edges if edge[1] in downstream), key=lambda edge: -graph.call(edge[1]).time)


def _past_loop_tail(graph: Graph, edge: Edge, backward: Site) -> Edge:
    """Steps over operations below the backward, such as `last = out.clone()`: they end the earlier iteration."""
    while (lines := fork(graph.call(edge[0]).site, backward)) and lines[0].file == lines[1].file:
        if lines[0].line < lines[1].line or not graph.consumers(edge[0]):
            break
        edge = graph.consumers(edge[0])[0], edge[0]
    return edge


def _carriers(made: Call, used: Site, backward: Site) -> list[Holder]:
    """What keeps the tensor from one iteration to the next: an attribute, a container or a variable of the loop."""
    statements = statements_of(made.site)
    if not statements:
        return []
    if changed := statements[0].changed_in_place(made.op):
        return [Holder(statements[0].place, changed)]
    lasting = []
    for statement in statements:
        holders = statement.holders() + statement.aliases()
        if statement.shares_loop_with(backward):
            lasting.append(holders)
            break
        lasting.append([holder for holder in holders if holder.is_container or not holder.name.isidentifier()])
    read = {expression for statement in statements_of(used) for expression in statement.reads()}
    read_again = [[holder for holder in holders if holder.name in read] for holders in lasting]
    best = next(filter(None, [*read_again, *lasting]), statements[0].holders())
    return [holder for holder in best if holder.place == best[-1].place]


def _starved(graph: Graph, edges: list[Edge]) -> list[torch.Tensor]:
    cut = set(edges)
    still_fed = set(reach(graph.roots, lambda node: [p for p in producers(node) if (node, p) not in cut]))
    return list(leaves(node for node in reach(producer for _, producer in edges) if node not in still_fed))
