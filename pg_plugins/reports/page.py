"""A report's page: one HTML file with no scripts and no links. All text is escaped."""

import base64
import io
import re
import warnings
from collections.abc import Iterable
from html import escape
from typing import Any

from matplotlib import rc_context
from matplotlib.figure import Figure

_STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; color: #1c1c1c; background: white;
       max-width: 54rem; margin: 2rem auto; padding: 0 1rem; overflow-wrap: break-word }
h2, h3 { margin: 2.2rem 0 0.3rem } p { margin: 0.3rem 0 0.8rem; color: #555 } img { width: 100% }
div, pre { overflow-x: auto; margin-bottom: 1rem } summary { cursor: pointer; color: #555 }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { text-align: left; padding: 0.25rem 1.5rem 0.25rem 0; border-bottom: 1px solid #ddd }
"""
# Text stays text, so that it can be edited and takes the reader's fonts for any script. With a
# fixed salt and no date, the same runs give the same file.
_SVG_SETTINGS: Any = {"svg.fonttype": "none", "svg.hashsalt": "pg_plugins"}


def page(title: str, summary: str, sections: Iterable[str]) -> str:
    return (
        '<!doctype html>\n<html lang="en"><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>{escape(title)}</title><style>{_STYLE}</style><h1>{escape(title)}</h1>"
        f"{paragraph(summary)}{''.join(sections)}</html>\n"
    )


def section(title: str, note: str, html: str, level: int = 2) -> str:
    return f"\n<h{level}>{escape(title)}</h{level}>{paragraph(note)}{html}"


def paragraph(text: str) -> str:
    return f"<p>{escape(text)}</p>" if text else ""


def table(header: Iterable[str], rows: Iterable[Iterable[Any]]) -> str:
    def line(tag: str, cells: Iterable[Any]) -> str:
        texts = (f"{cell:.5g}" if isinstance(cell, float) else str(cell) for cell in cells)
        return "<tr>" + "".join(_cell(tag, text) for text in texts) + "</tr>"

    body = "".join(line("td", row) for row in rows)
    return f"<div><table>{line('th', header)}{body}</table></div>"


def _cell(tag: str, text: str) -> str:
    """A number stays on one line with its interval."""
    style = ' style="white-space: nowrap"' if re.fullmatch(r"\S+ \[\S+, \S+\]", text) else ""
    return f"<{tag}{style}>{escape(text)}</{tag}>"


def folded(summary: str, text: str) -> str:
    """Text to copy, which a click on `summary` shows."""
    return f"<details><summary>{escape(summary)}</summary><pre>{escape(text)}</pre></details>"


def image(figure: Figure, description: str) -> str:
    file = io.BytesIO()
    with rc_context(_SVG_SETTINGS), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure.savefig(file, format="svg", metadata={"Date": None})
    data = base64.b64encode(file.getvalue()).decode()
    return f'<img alt="{escape(description)}" src="data:image/svg+xml;base64,{data}">'
