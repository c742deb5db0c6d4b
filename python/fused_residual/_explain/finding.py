"""The result of a diagnosis, as text and as JSON."""

import dataclasses
import textwrap
from typing import Literal, NamedTuple

from .sites import Place, Site, fork
from .source import text_at

Kind = Literal["forward-overwrite", "stale-graph", "carried-state", "buffer-update", "silent"]

HEADING = "fused_residual.explain:"
_MARGIN = 18
_WIDTH = 110


class Row(NamedTuple):
    label: str
    text: str
    source: str = ""

    def __str__(self) -> str:
        line = f"  {self.label}:".ljust(_MARGIN) + self.text
        return f"{line}\n{' ' * (_MARGIN + 2)}{self.source}" if self.source else line


@dataclasses.dataclass(frozen=True)
class Finding:
    """One cause of a failed or wrong backward. `str()` gives the report."""

    kind: Kind
    tensor: str
    saved_at: Place | None
    overwritten_at: Place | None
    carried_at: Place | None
    cure: str = dataclasses.field(compare=False)
    summary: str = dataclasses.field(compare=False, repr=False)
    rows: tuple[Row, ...] = dataclasses.field(compare=False, repr=False)

    def __str__(self) -> str:
        rows = [Row("tensor", self.tensor), *self.rows, Row("cure", _wrap(self.cure))]
        return "\n".join([f"{HEADING} {self.kind}: {self.summary}", *map(str, rows)])

    def as_json(self) -> dict[str, object]:
        places = {"saved_at": self.saved_at, "overwritten_at": self.overwritten_at, "carried_at": self.carried_at}
        as_objects = {key: place and place._asdict() for key, place in places.items()}
        return {"kind": self.kind, "tensor": self.tensor, **as_objects, "cure": self.cure}


def place_row(label: str, place: Place) -> Row:
    return Row(label, f"{place.file}:{place.line}", text_at(place))


def site_rows(label: str, site: Site, other: Site, *, unseen: str, library: bool = False) -> list[Row]:
    """The user's line; the call that led to it, where that tells it from the other site; and the library's line."""
    if site.place is None:
        return [Row(label, _wrap(f"cannot tell: {unseen}"))]
    rows = [place_row(label, site.place)]
    if (lines := fork(site, other)) and lines[0] != site.place:
        rows.append(place_row("  called from", lines[0]))
    if library and site.library and site.library != site.place:
        rows.append(place_row("  in library", site.library))
    return rows


def _wrap(text: str) -> str:
    # Code between backticks stays on one line, so that it can be copied and searched for.
    pieces = text.split("`")
    pieces[1::2] = [piece.replace(" ", "\0") for piece in pieces[1::2]]
    lines = textwrap.wrap("`".join(pieces), _WIDTH - _MARGIN, break_long_words=False, break_on_hyphens=False)
    return f"\n{' ' * _MARGIN}".join(lines).replace("\0", " ")
