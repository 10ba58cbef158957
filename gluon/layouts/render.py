"""Renders the picture of a layout for a terminal, as SVG, and as an HTML page."""

from __future__ import annotations

import colorsys
import html
import os
import sys
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from gluon.layouts.linear import Shape

_CHAR, _ROW = 7, 18  # the room for one character, in pixels

_PAGE = """<!DOCTYPE html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{title}</title>
<style>
body {{ margin: 0; background: #fff; color: #1c1c1c; font: 14px system-ui, sans-serif; }}
#status {{ position: fixed; inset: 0 0 auto; padding: 8px 12px; background: #1c1c1c; color: #fff; white-space: pre; }}
main {{ padding: {top}px 8px 8px; }}
.cell {{ cursor: crosshair; }}
.cell.related rect {{ stroke: #1c1c1c; stroke-width: 1.5; }}
.cell.pointed rect {{ fill: #1c1c1c; }}
.cell.pointed text {{ fill: #fff; }}
</style>
<div id="status" role="status">Point at an element.</div>
<main>{svg}</main>
<script>
const panels = [...document.querySelectorAll(".panel")];
let marked = [];
function mark(cell, name) {{
  cell.classList.add(name);
  marked.push(cell);
}}
document.querySelector("svg").addEventListener("pointerover", event => {{
  const cell = event.target.closest(".cell");
  if (!cell) return;
  marked.forEach(old => old.classList.remove("pointed", "related"));
  marked = [];
  const index = [...cell.parentNode.children].indexOf(cell);
  const lines = panels.map(panel => {{
    const twin = panel.children[index];
    panel.querySelectorAll(`[data-group="${{twin.dataset.group}}"]`).forEach(other => mark(other, "related"));
    mark(twin, "pointed");
    return twin.querySelector("title").textContent;
  }});
  document.getElementById("status").textContent = lines.join("\\n");
}});
</script>
</html>
"""


class Cell(NamedTuple):
    label: str
    detail: str
    group: str  # cells of one thread, bank or lane light up together
    hue: float
    shade: float

    @property
    def color(self) -> str:
        red, green, blue = colorsys.hls_to_rgb((self.hue + 0.58) % 1, 0.9 - 0.2 * self.shade, 0.75)
        return f"#{int(red * 255):02x}{int(green * 255):02x}{int(blue * 255):02x}"


@dataclass
class Panel:
    """One layout: rows of elements, each with its coordinates and its cell."""

    caption: str
    key: str
    rows: list[list[tuple[Shape, Cell]]]

    def __post_init__(self) -> None:
        firsts = [row[0][0] for row in self.rows]
        self.row_labels = [",".join(map(str, at[:-1] or at)) for at in firsts]
        self.margin = max(map(len, self.row_labels)) + 1
        self.columns = len(self.rows[0])
        self.pitch = max(len(str(self.columns - 1)), *(len(cell.label) for row in self.rows for _, cell in row)) + 1


def _printable(text: str) -> str:
    """Control characters would drive a terminal, and XML forbids them."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def _escaped(text: str) -> str:
    return html.escape(text if text.isprintable() else _printable(text))


@dataclass(repr=False)
class Picture:
    """One or two layouts of a tile. A notebook shows it inline; `str` gives it without colour."""

    title: str
    verdict: str
    panels: list[Panel]
    _just_shown: bool = field(default=False, init=False)

    def _spans(self, width: int) -> Iterator[tuple[str, str]]:
        """Pieces of text with their styles. A panel wider than `width` is cut into bands of columns."""
        yield f"{_printable(self.title)}\n", "bold"
        for panel in self.panels:
            yield f"\n{_printable(panel.caption)}\n", "bold"
            yield f"{panel.key}\n", ""
            fit = max((width - panel.margin) // panel.pitch, 1)
            band = panel.columns if fit >= panel.columns else 1 << fit.bit_length() - 1
            for start in range(0, panel.columns, band):
                numbers = range(start, min(start + band, panel.columns))
                yield "\n" + " " * panel.margin + "".join(f"{n:>{panel.pitch}}" for n in numbers) + "\n", "dim"
                for label, row in zip(panel.row_labels, panel.rows):
                    yield f"{label:>{panel.margin - 1}} ", "dim"
                    for _, cell in row[start : start + band]:
                        yield f"{cell.label:>{panel.pitch}}", f"#000000 on {cell.color}"
                    yield "\n", ""
        if self.verdict:
            yield f"\n{self.verdict}\n", "bold"

    def __str__(self) -> str:
        return "".join(text for text, _ in self._spans(sys.maxsize)).rstrip()

    def __repr__(self) -> str:
        return f"<picture: {_printable(self.title)}>"

    def print(self) -> None:
        """Prints it, in colour if the output is a terminal."""
        from rich.console import Console
        from rich.segment import Segment, Segments
        from rich.style import Style

        console = Console(force_jupyter=False)
        spans = self._spans(console.width if console.is_terminal else sys.maxsize)
        console.print(Segments(Segment(text, Style.parse(style)) for text, style in spans), crop=False, end="")

    def show(self) -> None:
        """Displays it in a notebook, or else prints it."""
        shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
        if not hasattr(shell, "kernel"):
            return self.print()
        self._just_shown = False
        self._ipython_display_()
        self._just_shown = True  # as the value of the cell, it must not appear again

    def _ipython_display_(self) -> None:
        from IPython.display import display

        if not self._just_shown:
            display({"text/html": self._repr_html_(), "text/plain": repr(self)}, raw=True)
        self._just_shown = False

    def _repr_html_(self) -> str:
        return f'<div style="overflow: auto; max-height: 80vh">{self.svg()}</div>'

    def svg(self) -> str:
        """An SVG image, in which each element has a tooltip."""
        columns = max(80, *(panel.margin + panel.columns * panel.pitch for panel in self.panels))
        parts, line = [], 0

        def paragraph(text: str, weight: str) -> None:
            nonlocal line
            for piece in textwrap.wrap(_printable(text), min(columns, 160)):
                line += 1
                parts.append(f'<text x="{_CHAR}" y="{line * _ROW}" font-weight="{weight}">{_escaped(piece)}</text>')

        paragraph(self.title, "bold")
        paragraph(self.verdict, "normal")
        for panel in self.panels:
            line += 1
            paragraph(panel.caption, "bold")
            paragraph(panel.key, "normal")
            parts += _grid(panel, line * _ROW + _ROW // 2)
            line += len(panel.rows) + 1
        width, height = (columns + 2) * _CHAR, (line + 1) * _ROW
        return (
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" viewBox="0 0 {width} {height}" '
            'font-family="ui-monospace, Menlo, Consolas, monospace" font-size="11" fill="#1c1c1c" '
            f'style="max-width: none"><rect width="100%" height="100%" fill="#fff"/>{"".join(parts)}</svg>'
        )

    def html(self) -> str:
        """A page that needs no other file. Pointing at an element says where it lives, and lights up its neighbours."""
        return _PAGE.format(title=_escaped(self.title), top=24 + 18 * len(self.panels), svg=self.svg())

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes an .html, .svg or .txt file."""
        formats = {".html": self.html, ".htm": self.html, ".svg": self.svg, ".txt": lambda: f"{self}\n"}
        if (suffix := Path(path).suffix.lower()) not in formats:
            raise ValueError(f"cannot tell the format of {os.fspath(path)!r}: end its name in .html, .svg or .txt")
        Path(path).write_text(formats[suffix](), encoding="utf-8")


def _grid(panel: Panel, top: int) -> Iterator[str]:
    left, pitch, baseline = (panel.margin + 1) * _CHAR, panel.pitch * _CHAR, _ROW - 5
    yield f'<g transform="translate({left} {top})" text-anchor="middle"><g fill="#666">'
    for column in range(panel.columns):
        yield f'<text x="{column * pitch + pitch // 2}" y="{baseline}">{column}</text>'
    for number, label in enumerate(panel.row_labels, 1):
        yield f'<text x="-4" y="{number * _ROW + baseline}" text-anchor="end">{label}</text>'
    yield '</g><g class="panel">'
    for number, row in enumerate(panel.rows, 1):
        for column, (at, cell) in enumerate(row):
            yield (
                f'<g class="cell" data-group="{cell.group}" transform="translate({column * pitch} {number * _ROW})">'
                f"<title>{list(at)}: {_escaped(cell.detail)}</title>"
                f'<rect width="{pitch - 1}" height="{_ROW - 1}" fill="{cell.color}"/>'
                f'<text x="{pitch // 2}" y="{baseline}">{cell.label}</text></g>'
            )
    yield "</g></g>"
