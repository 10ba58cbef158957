"""One CTA's timelines as an SVG picture. Names come from the author, so they are escaped."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from html import escape
from itertools import chain, repeat

from gluon_runtime.probes.recording import Event, Launch, Timeline
from gluon_runtime.probes.table import STEPS, place, printable
from gluon_runtime.program import Probe

# Light colors, on which black text stays legible
_PALETTE = "#ee8866", "#77aadd", "#44bb99", "#eedd88", "#ffaabb", "#99ddff", "#bbcc33", "#cc99dd", "#aaaa00", "#aa8877"
_RARE, _RUNNING, _UNKNOWN = "#999999", "#dddddd", "#f5f5f5"
_WIDTH, _LEFT, _ROW, _GAP, _LETTER = 1200, 170, 18, 8, 6.4  # pixels
_PLOT = _WIDTH - _LEFT - 40
_LEGIBLE = 40  # events of a partition that can be told apart across the picture


def svg(launches: Sequence[Launch], number: int, cta: tuple[int, ...] | None) -> str:
    """The whole CTA, and below it an enlargement of its middle if the bars are too many to read."""
    launch, timelines = _chosen(launches, number, cta)
    length = max(max(timeline.end for timeline in timelines), 1)
    note = STEPS if launch.nanoseconds is None else f"{length * launch.nanoseconds / 1000:,.1f} microseconds."
    if lost := sum(timeline.lost for timeline in timelines):
        note += f" {lost:,} events were lost, in the pale stretches."
    picture = _Picture(timelines)
    picture.caption(f"{launch.kernel} on {launch.device}, CTA {timelines[0].cta}: {length:,} {launch.unit}", bold=True)
    picture.caption(note)
    picture.panel(0, length)
    starts = max((timeline.intervals["start"] for timeline in timelines), key=len)
    if len(starts) > 3 * _LEGIBLE:
        start, end = (int(starts[(len(starts) + side * _LEGIBLE) // 2]) for side in (-1, 1))
        picture.caption(f"Enlarged, from {start:,} to {end:,} {launch.unit}", bold=True)
        picture.panel(start, max(end, start + 1))
    picture.legend()
    return picture.text()


def _chosen(launches: Sequence[Launch], number: int, cta: tuple[int, ...] | None) -> tuple[Launch, list[Timeline]]:
    if not -len(launches) <= number < len(launches):
        raise ValueError(f"there is no launch {number} to draw: the profile has recorded {len(launches)}")
    launch = launches[number]
    recorded = list(dict.fromkeys(timeline.cta for timeline in launch.timelines))
    given = (cta,) if isinstance(cta, int) else cta
    wanted = recorded[0] if given is None and recorded else (*(given or ()), 0, 0, 0)[:3]
    if wanted not in recorded:
        raise ValueError(f"the CTA {wanted} was not recorded; these were: {', '.join(map(str, recorded))}")
    return launch, [timeline for timeline in launch.timelines if timeline.cta == wanted]


def _title(probe: Probe) -> str:
    return f'scope "{probe.name}"' if probe.kind == "scope" else probe.name


class _Picture:
    """Grows downwards. Each kind of wait and each scope has a color, as long as the palette lasts."""

    def __init__(self, timelines: Sequence[Timeline]) -> None:
        self.timelines, self.top = timelines, 6
        self.shapes: list[str] = []
        times = Counter[str]()
        for event in (event for timeline in timelines for event in timeline.events()):
            times[_title(event.probe)] += event.end - event.start
        self.colors = dict(zip((title for title, _ in times.most_common()), chain(_PALETTE, repeat(_RARE))))

    def caption(self, text: str, bold: bool = False) -> None:
        self.shapes.append(_text(10, self.top + 14, text, 'font-weight="bold"' * bold))
        self.top += _ROW + 2

    def panel(self, start: int, end: int) -> None:
        self.top += _GAP
        for timeline in self.timelines:
            self._lane(timeline, start, end)
        power = 10 ** max(math.floor(math.log10((end - start) / 8)), 0)
        step = next(power * each for each in (1, 2, 5, 10) if power * each * 8 >= end - start)
        for time in range(start + -start % step, end + 1, step):
            x = _LEFT + _PLOT * (time - start) / (end - start)
            label = _text(x, self.top + 14, f"{time:,}", 'text-anchor="middle"')
            self.shapes += [_box(x, self.top - 6, 1, 6, "#000"), label]
        self.top += _ROW + _GAP

    def _lane(self, timeline: Timeline, start: int, end: int) -> None:
        """The waits in one row, and below it a row for each depth of scopes."""

        def bar(first: int, last: int, row: int, color: str, label: str = "", tip: str = "") -> None:
            if first <= end and last >= start:
                left, right = (_PLOT * (time - start) / (end - start) for time in (max(first, start), min(last, end)))
                top, label = self.top + row * (_ROW + 1), _clipped(label, right - left - 6)
                self.shapes.append(_box(_LEFT + left, top, right - left, _ROW, color, tip))
                self.shapes += [_text(_LEFT + left + 3, top + 13, label, 'pointer-events="none"')] * bool(label)

        self.shapes.append(
            _text(_LEFT - 8, self.top + 13, _clipped(timeline.partition, _LEFT - 8), 'text-anchor="end"')
        )
        bar(timeline.start, timeline.end, 0, _UNKNOWN)
        bar(timeline.start, timeline.start + timeline.recorded, 0, _RUNNING)
        open_scopes: list[int] = []  # their ends
        rows = 1
        for event in timeline.events():
            row, label = 0, event.probe.name.removeprefix("mbarrier.wait on ")
            if event.probe.kind == "scope":
                open_scopes = [*(each for each in open_scopes if each > event.start), event.end]
                row, label = len(open_scopes), event.probe.name
            rows = max(rows, row + 1)
            bar(event.start, event.end, row, self.colors[_title(event.probe)], label, _tip(event))
        self.top += rows * (_ROW + 1) + _GAP

    def legend(self) -> None:
        x: float = _LEFT
        for title, color in ({"running": _RUNNING} | self.colors).items():
            label = _clipped(title, _PLOT / 2)
            if x + (width := 40 + len(label) * _LETTER) > _WIDTH:
                x, self.top = _LEFT, self.top + _ROW
            self.shapes += [_box(x, self.top + 4, 12, 12, color), _text(x + 17, self.top + 14, label)]
            x += width
        self.top += _ROW + _GAP

    def text(self) -> str:
        size = f'width="{_WIDTH}" height="{self.top}" viewBox="0 0 {_WIDTH} {self.top}"'
        head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">'
        return "\n".join([head, _box(0, 0, _WIDTH, self.top, "#fff"), *self.shapes, "</svg>\n"])


def _tip(event: Event) -> str:
    probe = event.probe
    peers = f", for {', '.join(probe.peers)}" if probe.peers else ""
    return f"{probe.name}, {place(probe)}: {event.end - event.start:,}{peers}"


def _clipped(text: str, pixels: float) -> str:
    letters = int(pixels / _LETTER)
    return text if len(text) <= letters else text[: letters - 1] + "…" if letters > 4 else ""


def _box(x: float, y: float, width: float, height: float, color: str, tip: str = "") -> str:
    start = f'<rect x="{x:.2f}" y="{y}" width="{width:.2f}" height="{height}" fill="{color}"'
    return f"{start}><title>{escape(printable(tip))}</title></rect>" if tip else f"{start}/>"


def _text(x: float, y: float, text: str, style: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y}" {style}>{escape(printable(text))}</text>'
