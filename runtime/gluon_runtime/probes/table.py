"""Who waits for whom: the sums over a profile's timelines."""

from __future__ import annotations

import os
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gluon_runtime.emulator.core.source import plural
from gluon_runtime.probes.profiles import Profile
from gluon_runtime.probes.recording import Launch
from gluon_runtime.program import Probe

STEPS = "The emulator's clock counts steps, the instructions that it has run. They are not a GPU's time."
_SOURCE_WIDTH = 72


class Row(NamedTuple):
    kernel: str
    device: str
    partition: str
    kind: str  # "mbarrier", "mma", "copy", "barrier", "exchange", "memory" or "scope"
    name: str
    file: str
    line: int
    source: str
    waits_for: tuple[str, ...]
    events: int
    time: int  # in all recorded CTAs, in the launch's unit
    share: float  # of the partition's recorded time


def printable(text: str) -> str:
    """Control characters are no text to a terminal, and not allowed in XML."""
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)


def place(probe: Probe) -> str:
    return f"{os.path.basename(probe.frames[0].file)}:{probe.frames[0].line}"


def _by_kernel(launches: Sequence[Launch]) -> dict[tuple[str, str], list[Launch]]:
    groups = defaultdict(list)
    for launch in launches:
        groups[launch.kernel, launch.device].append(launch)
    return groups


def rows(launches: Sequence[Launch]) -> list[Row]:
    return [row for group in _by_kernel(launches).values() for row in _rows(group)]


def _rows(launches: Sequence[Launch]) -> list[Row]:
    spans, counts, times = Counter[str](), Counter[tuple](), Counter[tuple]()
    for timeline in (timeline for launch in launches for timeline in launch.timelines):
        spans[timeline.partition] += timeline.recorded
        numbers, lengths = timeline.intervals["probe"], timeline.intervals["end"] - timeline.intervals["start"]
        often, long = np.bincount(numbers), np.bincount(numbers, lengths)
        for number in np.flatnonzero(often).tolist():
            probe = timeline.table[number]
            at = probe.frames[0]
            key = timeline.partition, probe.kind, probe.name, at.file, at.line, at.source, probe.peers
            counts[key] += int(often[number])
            times[key] += int(long[number])
    order, first = list(spans), launches[0]
    return [
        Row(first.kernel, first.device, *key, counts[key], times[key], times[key] / max(spans[key[0]], 1))  # type: ignore[call-arg]
        for key in sorted(counts, key=lambda key: (order.index(key[0]), key[1] == "scope", -times[key]))
    ]


def text(profile: Profile) -> str:
    parts = ["\n".join(map(printable, _section(group))) for group in _by_kernel(profile.launches).values()]
    notes = [STEPS] * any(launch.unit == "steps" for launch in profile.launches)
    if profile.lost:
        notes.append(
            f"{plural(profile.lost, 'event')} lost: a partition keeps its first {profile.most_events}, and the "
            "shares are of the time that those cover. Raise `events` to see more."
        )
    for (kernel, reason), count in profile.skipped.items():
        notes.append(f"{count} {'launch' if count == 1 else 'launches'} of {kernel} not recorded: {reason}.")
    return "\n\n".join([*(parts or ["No launch was recorded."]), *(["\n".join(notes)] if notes else [])])


def _section(launches: Sequence[Launch]) -> list[str]:
    first, found = launches[0], _rows(launches)
    recorded = sum(len({timeline.cta for timeline in launch.timelines}) for launch in launches)
    head = f"{first.kernel} on {first.device}: {len(launches)} {'launch' if len(launches) == 1 else 'launches'}, "
    head += f"{recorded} of {plural(sum(launch.ctas for launch in launches), 'CTA')} recorded, times in {first.unit}"
    lines = [head + (f" of {first.nanoseconds:.3g} ns" if first.nanoseconds else ""), ""]
    lengths = defaultdict(list)
    for timeline in (timeline for launch in launches for timeline in launch.timelines):
        lengths[timeline.partition].append(timeline.end - timeline.start)
    for partition, each in lengths.items():
        waits = [row for row in found if row.partition == partition and row.kind != "scope"]
        lines.append(f"{partition} runs for {sum(each) // len(each):,} {first.unit}, and {_summary(waits)}")
    header = ("partition", "share", "count", "mean", "in", "waits for", "line", "")
    return [*lines, "", *_aligned([header, *map(_cells, found)])] if found else lines


def _summary(waits: Sequence[Row]) -> str:
    shares: dict[str, float] = defaultdict(float)
    for row in waits:
        shares[" and ".join(row.waits_for) or row.name] += row.share
    ranked = sorted(shares.items(), key=lambda pair: -pair[1])[:3]
    causes = "; ".join(f"{share:.0%} for {whom}" for whom, share in ranked if share >= 0.005)
    return f"waits {sum(shares.values()):.0%} of the time{causes and ': '}{causes}" if waits else "never waits"


def _cells(row: Row) -> tuple[str, ...]:
    numbers = f"{row.share:.1%}", f"{row.events:,}", f"{row.time / row.events:,.0f}"
    what = f'scope "{row.name}"' if row.kind == "scope" else row.name
    source = row.source if len(row.source) <= _SOURCE_WIDTH else row.source[: _SOURCE_WIDTH - 3] + "..."
    return row.partition, *numbers, what, ", ".join(row.waits_for), f"{os.path.basename(row.file)}:{row.line}", source


def _aligned(table: Sequence[tuple[str, ...]]) -> list[str]:
    table = [tuple(map(printable, cells)) for cells in table]
    widths = [max(map(len, column)) for column in zip(*table)]
    return [
        "  ".join(f"{cell:{'>' if 1 <= at <= 3 else '<'}{widths[at]}}" for at, cell in enumerate(cells)).rstrip()
        for cells in table
    ]
