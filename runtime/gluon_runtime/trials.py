"""Timed launches that leave the caller's arrays as they are, by running on copies."""

from __future__ import annotations

import ctypes
import statistics
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

from gluon_runtime.arrays import HOST, ArrayView, Library
from gluon_runtime.descriptor import DescriptorView
from gluon_runtime.devices import Device, device
from gluon_runtime.gpu import Gpu
from gluon_runtime.operands import Grid, Operand
from gluon_runtime.program import Program
from gluon_runtime.staging import ALIGNMENT, regions_of

_FLUSH_BYTES = 256 << 20  # more than any L2 holds; clearing them also lets the host run ahead of the GPU
_FEWEST_RUNS, _MOST_RUNS = 3, 200


class _Copies(Library):
    def storage(self, view: ArrayView) -> range:
        return view.owner

    def stream_getter(self, index: int) -> Callable[[], int]:
        return lambda: 0


_COPIES = _Copies()


class Trials:
    """Times programs on `device`. Every run starts from fresh copies of `protected`, with their aliasing."""

    def __init__(self, device: Device, protected: Iterable[ArrayView]) -> None:
        self.device = device
        self.gpu = device if isinstance(device, Gpu) else None
        self.stream = self.gpu.current_stream() if self.gpu else 0
        self._flush = self.gpu.empty(_FLUSH_BYTES, "u8") if self.gpu else None
        self._mirrors = []
        for region in regions_of(protected):
            memory = device.empty(region.size + ALIGNMENT, "u8")
            self._mirrors.append((region, region.mirror_in(memory.address if self.gpu else memory.ctypes.data), memory))

    def _moved(self, operand: Operand) -> Any:
        if isinstance(operand, DescriptorView):
            base = self._moved(operand.base)
            return operand._replace(base=base, geometry=operand.geometry._replace(address=base.address))
        for region, mirror, _ in self._mirrors:
            if isinstance(operand, ArrayView) and region.start <= operand.address < region.stop:
                place, addresses = self.gpu.name if self.gpu else HOST, range(mirror, mirror + region.size)
                address = operand.address - region.start + mirror
                return replace(operand, address=address, place=place, library=_COPIES, owner=addresses)
        return operand

    def _refresh(self) -> None:
        for region, mirror, _ in self._mirrors:
            place = region.views[0].place
            if self.gpu:
                self.gpu.copy(mirror, region.start, region.size, self.stream)
            elif place == HOST:
                ctypes.memmove(mirror, region.start, region.size)
            else:
                home: Any = device(place)
                home.synchronize()
                home.copy(mirror, region.start, region.size, 0)
                home.wait_for(0)

    def runner(self, program: Program, grid: Grid, operands: Sequence[Operand]) -> Callable[..., None]:
        """A function for one run, which records the two events that it may be given around the kernel."""
        executable, moved = self.device.load(program), [self._moved(operand) for operand in operands]

        def run(start: Any = None, end: Any = None) -> None:
            self._refresh()
            if start and self._flush:
                self._flush.zero_(self.stream)
            if start:
                start.record(self.stream)
            executable.run(grid, moved, self.stream)
            if end:
                end.record(self.stream)

        return run

    def time(self, run: Callable[..., None], budget: float) -> float:
        """The median milliseconds of a runner's kernel, with a cold L2, over runs that take about `budget` ms."""

        def measure(count: int) -> float:
            events = [(self.device.event(), self.device.event()) for _ in range(count)]
            for start, end in events:
                run(start, end)
            return statistics.median(start.elapsed_time(end) for start, end in events)

        first = measure(1)
        if not self.gpu:
            return first
        return measure(min(max(int(budget / (first + 0.1)), _FEWEST_RUNS), _MOST_RUNS))
