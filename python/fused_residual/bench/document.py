"""A document as a list of blocks, written as Markdown or as one self-contained HTML page. All content is text."""

import base64
import html
import re
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import resources
from string import Template

import pandas as pd

from .tables import LOSS_MARK


@dataclass(frozen=True)
class Heading:
    text: str
    level: int = 2


@dataclass(frozen=True)
class Paragraph:
    text: str


@dataclass(frozen=True)
class Bullets:
    items: Sequence[str]


@dataclass(frozen=True)
class Table:
    cells: pd.DataFrame
    folded_under: str | None = None
    """A summary line to fold the table under. The Markdown report leaves folded tables to the page and the CSV."""


@dataclass(frozen=True)
class Chart:
    file_name: str
    description: str
    svg: str


Block = Heading | Paragraph | Bullets | Table | Chart


def to_markdown(blocks: Sequence[Block], with_charts: bool = True) -> str:
    parts = []
    for block in blocks:
        match block:
            case Heading(text, level):
                parts.append(f"{'#' * level} {_markdown_text(text)}")
            case Paragraph(text):
                parts.append(_markdown_text(text))
            case Bullets(items):
                parts.append("\n".join(f"- {_markdown_text(item)}" for item in items))
            case Table(cells, None):
                header, *rows = [map(_markdown_text, row) for row in [cells.columns, *cells.to_numpy()]]
                parts.append("\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * cells.shape[1], *rows]))
            case Chart(file_name, description, _) if with_charts:
                parts.append(f"![{_markdown_text(description)}]({file_name})")
    return "\n\n".join(parts) + "\n"


def _markdown_text(text: str) -> str:
    # An underscore between letters is plain text already.
    return re.sub(r"[\\`*\[\]<>|&~$#]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(text.split()))


def to_html(blocks: Sequence[Block]) -> str:
    headings = [(index, block) for index, block in enumerate(blocks) if isinstance(block, Heading)]
    links = [f'<a href="#s{index}">{html.escape(block.text)}</a>' for index, block in headings if block.level == 2]
    template = Template(resources.files(__package__).joinpath("page.html").read_text(encoding="utf-8"))
    return template.substitute(
        title=html.escape(headings[0][1].text),
        links="\n".join(links),
        body="\n".join(_html_block(block, index) for index, block in enumerate(blocks)),
    )


def _html_block(block: Block, index: int) -> str:
    match block:
        case Heading(text, level):
            return f'<h{level} id="s{index}">{html.escape(text)}</h{level}>'
        case Paragraph(text):
            return f"<p>{html.escape(text)}</p>"
        case Bullets(items):
            return f"<ul>{''.join(f'<li>{html.escape(item)}</li>' for item in items)}</ul>"
        case Chart(_, description, svg):
            source = base64.b64encode(svg.encode()).decode()
            return f'<img alt="{html.escape(description)}" src="data:image/svg+xml;base64,{source}">'
        case Table(cells, summary):
            table = _html_table(cells)
            return f"<details><summary>{html.escape(summary)}</summary>{table}</details>" if summary else table


def _html_table(cells: pd.DataFrame) -> str:
    def cell(text: str) -> str:
        style = "loss" if text.startswith((LOSS_MARK, "MISSED", "raises")) else "prose" if len(text) > 60 else ""
        return f'<td class="{style}">{html.escape(text)}</td>' if style else f"<td>{html.escape(text)}</td>"

    header = "".join(f"<th>{html.escape(name)}</th>" for name in cells.columns)
    rows = "\n".join(f"<tr>{''.join(map(cell, row))}</tr>" for row in cells.to_numpy())
    return f'<div class="table"><table><thead><tr>{header}</tr></thead><tbody>\n{rows}\n</tbody></table></div>'
