"""Which CTAs of a launch record their timelines, and reading those back."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gluon_runtime.devices import Device
from gluon_runtime.errors import LaunchError
from gluon_runtime.operands import Grid
from gluon_runtime.probes import formats
from gluon_runtime.probes.profiles import active
from gluon_runtime.program import Probe, Program

Reader = Callable[[int, int], bytes]  # of so many bytes from an offset
_MOST_BYTES = 1 << 30
_EVENT = np.dtype([("probe", np.int32), ("start", np.int64), ("end", np.int64)])


class Event(NamedTuple):
    """One wait, or one pass through a scope. Times count from the start of its CTA."""

    probe: Probe
    start: int
    end: int


@dataclass(frozen=True, eq=False)
class Timeline:
    """What one partition of one CTA did."""

    cta: tuple[int, int, int]
    partition: str
    start: int  # like `end`, from the start of the CTA
    end: int
    recorded: int  # its time up to the last edge that was stored
    lost: int  # events
    cta_start: int  # nanoseconds on the device's steady clock
    table: tuple[Probe, ...]
    intervals: np.ndarray  # of `_EVENT`, by start, outer ones first

    def events(self) -> Iterator[Event]:
        return (Event(self.table[probe], start, end) for probe, start, end in self.intervals.tolist())


@dataclass(frozen=True, eq=False)
class Launch:
    kernel: str
    device: str
    ctas: int  # in the grid
    unit: str  # of all times: "cycles", "ticks" where a chip has no wide counter of cycles, or the emulator's "steps"
    nanoseconds: float | None  # in one of those, as measured during the launch; None on the emulator
    timelines: tuple[Timeline, ...]


class Recording:
    """The timelines of one launch: those of whole clusters, spread evenly over the grid.

    They stay on the device until someone asks for them, so that profiled launches queue up as plain ones do.
    """

    def __init__(self, device: Device, program: Program, grid: Grid) -> None:
        assert program.probes
        metadata, profile = program.metadata, active[-1]
        self.device, self.name, self.probes = device, metadata.name, program.probes
        self._profiles = tuple(active)
        self._result: Reader | Launch | None = None
        self.grid = (grid[0] * metadata.num_ctas, grid[1], grid[2])
        self.cluster_ctas = metadata.num_ctas * metadata.cluster_size
        clusters = min(math.prod(self.grid) // self.cluster_ctas, (1 << 31) - 1)
        # An odd step does not keep hitting one column of a grid whose width is a power of two.
        self.step = -(-clusters // max(profile.most_ctas // self.cluster_ctas, 1)) | 1
        self.clusters, self.capacity = -(-clusters // self.step), 2 * profile.most_events
        self.count = self.clusters * self.cluster_ctas * len(self.probes.partitions)
        self.header_bytes = self.count * formats.HEADER.size
        self.stride = (self.capacity + formats.MOST_IN_GROUP) * formats.EDGE_BYTES
        self.size = self.header_bytes + self.count * self.stride
        if self.size > _MOST_BYTES:
            raise LaunchError(
                f"the timelines of {self.name} would take {self.size >> 20} MiB, but {_MOST_BYTES >> 20} are the most; "
                "give gluon.profile fewer events or ctas"
            )

    def submit(self, read: Reader) -> None:
        """Once the kernel has been launched."""
        self._result, profiles, self._profiles = read, self._profiles, ()
        for profile in profiles:
            profile._add(self)

    def launch(self) -> Launch:
        assert self._result
        if not isinstance(self._result, Launch):
            self.device.synchronize()  # The launch's own stream may be gone by now.
            self._result = self._collect(self._result)  # which drops the reader, and so frees its memory
        return self._result

    def _collect(self, read: Reader) -> Launch:
        headers = list(formats.HEADER.iter_unpack(read(0, self.header_bytes)))
        width = len(self.probes.partitions)
        ran = {number: header for number, header in enumerate(headers) if header[2]}
        timelines = []
        for number, header in ran.items():
            first = number - number % width
            origin = min(ran[each][:2] for each in range(first, first + width) if each in ran)
            timelines.append(self._timeline(read, number, header, origin))
        cycles, nanoseconds = (sum(header[at + 2] - header[at] for header in ran.values()) for at in range(2))
        is_emulated = self.device.kind == "emu"
        unit = "steps" if is_emulated else "ticks" if self.device.target.startswith(("gfx10", "gfx11")) else "cycles"
        pace = None if is_emulated else nanoseconds / cycles if cycles and nanoseconds else 1.0
        return Launch(self.name, self.device.name, math.prod(self.grid), unit, pace, tuple(timelines))

    def _timeline(self, read: Reader, number: int, header: tuple[int, ...], origin: tuple[int, ...]) -> Timeline:
        (start, _, end, _, edges), (nth, partition) = header, divmod(number, len(self.probes.partitions))
        at = self.header_bytes + number * self.stride
        marks, clocks = self._edges(read, at, min(edges, self.capacity))
        steps = np.diff(clocks, prepend=np.uint32(start & 0xFFFFFFFF))  # wraps, as the 32 bits of the clock do
        times = start - origin[0] + np.cumsum(steps, dtype=np.int64)
        intervals = _paired(marks, times)
        cta = nth // self.cluster_ctas * self.step * self.cluster_ctas + nth % self.cluster_ctas
        ids = cta % self.grid[0], cta // self.grid[0] % self.grid[1], cta // (self.grid[0] * self.grid[1])
        start, end = start - origin[0], end - origin[0]
        recorded, lost = (int(times[-1]) if edges > self.capacity else end) - start, edges // 2 - len(intervals)
        name = self.probes.partitions[partition]
        return Timeline(ids, name, start, end, recorded, lost, origin[1], self.probes.table, intervals)

    def _edges(self, read: Reader, at: int, count: int) -> tuple[np.ndarray, np.ndarray]:
        """The marks and the clocks of the first `count` edges of the timeline that starts `at` this byte."""
        words = np.frombuffer(read(at, (count + formats.MOST_IN_GROUP) * formats.EDGE_BYTES), "<u4")
        found: list[tuple[int, int]] = []
        while len(found) < count:
            start = len(found) * formats.EDGE_BYTES // words.itemsize
            found += [(mark, start + word) for mark, word in self.probes.groups[words[start]]]
        marks, places = np.array(found[:count], np.int64).reshape(-1, 2).T
        return marks, words[places]


def _paired(marks: np.ndarray, times: np.ndarray) -> np.ndarray:
    """A probe's edges take turns, so each one that closes belongs to the probe's edge before."""
    order = np.argsort(marks >> 1, kind="stable")
    closing = np.flatnonzero(marks[order] & 1)
    closing = closing[np.argsort(order[closing - 1])]
    intervals = np.empty(len(closing), _EVENT)
    intervals["probe"] = marks[order[closing]] >> 1
    intervals["start"], intervals["end"] = times[order[closing - 1]], times[order[closing]]
    return intervals


def start(device: Device, program: Program, grid: Grid, is_captured: bool) -> Recording | None:
    """None if nothing is to be recorded."""
    if not active or not active[-1]._wants(program.metadata.name):
        return None
    if is_captured:
        for profile in active:
            profile.skipped[program.metadata.name, "it was captured in a graph"] += 1
        return None
    return Recording(device, program, grid)
