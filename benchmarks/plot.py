"""Ratios as an SVG picture: a line for each group, with a dot for each case and a bar for their geometric mean."""

import math
import statistics
from html import escape

WIDTH, LEFT, RIGHT, TOP, LINE = 800, 230, 730, 58, 36
TICKS = (0.6, 0.8, 1, 1.25, 1.5, 2, 3, 4, 6)
INK, FAINT, DOT = "#1f2328", "#656d76", "#0969da"


def _x(ratio: float) -> float:
    """A ratio beyond the axis is drawn at its end."""
    ratio = min(max(ratio, TICKS[0]), TICKS[-1])
    return LEFT + (RIGHT - LEFT) * math.log(ratio / TICKS[0]) / math.log(TICKS[-1] / TICKS[0])


def _text(x: float, y: float, text: str, anchor: str = "start", colour: str = INK, size: int = 13) -> str:
    return f'<text x="{x:.1f}" y="{y}" text-anchor="{anchor}" fill="{colour}" font-size="{size}">{escape(text)}</text>'


def _upright(x: float, top: float, bottom: float, colour: str, width: float) -> str:
    return f'<path d="M{x:.1f} {top}V{bottom}" stroke="{colour}" stroke-width="{width}"/>'


def _line(name: str, rows: list, y: int) -> list[str]:
    mean = statistics.geometric_mean(row.ratio for row in rows)
    return [
        _text(16, y - 2, name),
        _text(16, y + 12, f"against {rows[0].against}", colour=FAINT, size=11),
        *(f'<circle cx="{_x(row.ratio):.1f}" cy="{y}" r="4" fill="{DOT}" opacity="0.45"/>' for row in rows),
        _upright(_x(mean), y - 9, y + 9, INK, 2),
        _text(WIDTH - 16, y + 5, f"{mean:.2f}×", "end"),
    ]


def draw(groups: dict[str, list], card: str) -> str:
    bottom = TOP + LINE * len(groups)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {bottom + 30}" font-family="sans-serif">',
        '<rect width="100%" height="100%" fill="white"/>',
        _text(16, 24, f"Speed as a multiple of the peer's, on one {card}", size=15),
        _text(16, 42, "Dots are cases, and bars their geometric means. Right of 1 is faster.", colour=FAINT, size=11),
    ]
    for tick in TICKS:
        parts.append(_upright(_x(tick), TOP, bottom, FAINT if tick == 1 else "#e4e7eb", 1))
        parts.append(_text(_x(tick), bottom + 16, f"{tick}×", "middle", FAINT, 11))
    for number, (name, rows) in enumerate(groups.items()):
        parts += _line(name, rows, TOP + LINE * number + LINE // 2)
    return "\n".join([*parts, "</svg>\n"])
