"""Reads the user's statements, so that a cure can speak of their variables."""

import ast
import dataclasses
import functools
import linecache
from collections.abc import Iterator
from typing import NamedTuple

from .sites import Place, Site

_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Module)
_ASSIGNABLE = (ast.Name, ast.Attribute, ast.Subscript)
_STORING_METHODS = ("append", "appendleft", "extend", "insert", "add", "push", "put")


class Holder(NamedTuple):
    """A variable, attribute, item or container into which a statement puts a value."""

    place: Place
    name: str
    is_container: bool = False


@dataclasses.dataclass(frozen=True)
class Statement:
    place: Place
    node: ast.stmt
    enclosing: tuple[ast.AST, ...]  # outermost first

    def holders(self) -> list[Holder]:
        if isinstance(self.node, ast.Assign):
            targets = [leaf for target in self.node.targets for leaf in _unpacked(target)]
        elif isinstance(self.node, (ast.AugAssign, ast.AnnAssign)):
            targets = [self.node.target]
        elif store := _store_call(self.node):
            return [Holder(self.place, ast.unparse(store[0]), is_container=True)]
        else:
            targets = []
        return [Holder(self.place, ast.unparse(target)) for target in targets]

    def aliases(self) -> list[Holder]:
        """Where later statements of the same function put this one's results, unchanged."""
        names = {holder.name for holder in self.holders()}
        scope = next(node for node in reversed(self.enclosing) if isinstance(node, _SCOPES))
        found: list[Holder] = []
        for node in sorted((n for n in ast.walk(scope) if isinstance(n, ast.stmt)), key=lambda n: n.lineno):
            store = _store_call(node)
            values = [node.value] if isinstance(node, ast.Assign) else store[1] if store else []
            moved = {ast.unparse(leaf) for value in values for leaf in _unpacked(value)}
            if node.lineno > self.place.line and names & moved:
                found += Statement(Place(self.place.file, node.lineno), node, self.enclosing).holders()
                names.update(holder.name for holder in found)
        return found

    def reads(self) -> set[str]:
        """The variables, attributes and items that the statement reads."""
        updated = [self.node.target] if isinstance(self.node, ast.AugAssign) else []
        loaded = [node for node in ast.walk(self.node) if isinstance(getattr(node, "ctx", None), ast.Load)]
        return set(map(ast.unparse, [*updated, *loaded]))

    def shares_loop_with(self, site: Site) -> bool:
        loops = [node for node in self.enclosing if isinstance(node, (ast.For, ast.While))]
        return any(_spans(loop, place.line) for loop in loops for place in site.stack if place.file == self.place.file)

    def without_augmented_assignment(self) -> str | None:
        """`x = x + y` for `x += y`."""
        if not isinstance(self.node, ast.AugAssign):
            return None
        value = ast.BinOp(self.node.target, self.node.op, self.node.value)
        return f"{ast.unparse(self.node.target)} = {ast.unparse(value)}"

    def changed_in_place(self, op: str, *, through_view: bool = False) -> str | None:
        """The expression for the whole tensor that `op` changes here."""
        for node in ast.walk(self.node):
            match node:
                case ast.Subscript(value=changed, ctx=ast.Store()) if op == "__setitem__":
                    return ast.unparse(_whole(changed, through_view))
                case ast.Call(func=ast.Attribute(value=changed, attr=method), args=args) if (
                    method == op and op.endswith("_")
                ):
                    is_function = args and ast.unparse(changed).split(".")[0] in ("torch", "nn", "F", "init")
                    if isinstance(whole := _whole(args[0] if is_function else changed, through_view), _ASSIGNABLE):
                        return ast.unparse(whole)
        return None


def text_at(place: Place) -> str:
    return linecache.getline(place.file, place.line).strip()


def statement_at(place: Place | None) -> Statement | None:
    if place is None or (tree := _parse("".join(linecache.getlines(place.file)))) is None:
        return None
    chain: list[ast.AST] = [tree]
    while inner := next((node for node in _blocks_in(chain[-1]) if _spans(node, place.line)), None):
        chain.append(inner)
    return Statement(place, chain[-1], tuple(chain[:-1])) if isinstance(chain[-1], ast.stmt) else None


def statements_of(site: Site) -> list[Statement]:
    return [statement for place in site.stack if (statement := statement_at(place))]


@functools.lru_cache(maxsize=8)
def _parse(text: str) -> ast.Module | None:
    try:
        return ast.parse(text)
    except SyntaxError:  # a notebook cell with magics, or a file that was edited during the run
        return None


def _blocks_in(node: ast.AST) -> Iterator[ast.stmt]:
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.stmt):
            yield child
        elif isinstance(child, (ast.ExceptHandler, ast.match_case)):
            yield from _blocks_in(child)


def _spans(node: ast.stmt, line: int) -> bool:
    return node.lineno <= line <= (node.end_lineno or node.lineno)


def _unpacked(node: ast.expr) -> list[ast.expr]:
    if isinstance(node, (ast.Tuple, ast.List)):
        return [leaf for element in node.elts for leaf in _unpacked(element)]
    return [node]


def _whole(node: ast.expr, is_view: bool) -> ast.expr:
    """`x` for `x[:, 0].detach().mul_(2)`. A plain index stays unless it made a view: `xs[0]` may be a list's item."""
    match node:
        case ast.Subscript(value=inner, slice=index) if is_view or isinstance(index, (ast.Tuple, ast.Slice)):
            return _whole(inner, is_view)
        case ast.Call(func=ast.Attribute(value=inner)):
            return _whole(inner, is_view)
        case ast.Attribute(value=inner, attr="data" | "T" | "mT" | "H" | "mH" | "real" | "imag"):
            return _whole(inner, is_view)
    return node


def _store_call(node: ast.stmt) -> tuple[ast.expr, list[ast.expr]] | None:
    match node:
        case ast.Expr(value=ast.Call(func=ast.Attribute(value=container, attr=method), args=values)):
            if method in _STORING_METHODS:
                return container, values
    return None
