"""HTML for notebooks. Whatever is passed in stays text."""

from collections.abc import Iterable, Sequence
from html import escape


def table(caption: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [
        "<tr>" + "".join(f"<{tag}>{escape(str(cell))}</{tag}>" for cell in row) + "</tr>"
        for tag, row in [("th", header), *(("td", row) for row in rows)]
    ]
    return f"<table><caption>{escape(caption)}</caption>{''.join(lines)}</table>"


def preformatted(text: str) -> str:
    return f"<pre>{escape(text)}</pre>"


def folded(summary: str, markup: str) -> str:
    """`markup` is from one of these functions."""
    return f"<details><summary>{escape(summary)}</summary>{markup}</details>"
