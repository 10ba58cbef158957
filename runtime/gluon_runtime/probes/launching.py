"""Launches an instrumented kernel: fills in its extra parameters, and reads what it has written to them."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from gluon_runtime.arrays import HOST, ArrayView
from gluon_runtime.descriptor import DescriptorView
from gluon_runtime.devices import Device
from gluon_runtime.errors import KernelFault, LaunchError
from gluon_runtime.gpu import Gpu
from gluon_runtime.operands import Grid, Operand, arrays_in
from gluon_runtime.probes import faults, formats, recording
from gluon_runtime.probes.memory import Memory
from gluon_runtime.program import Param, Program

Run = Callable[[Grid, Sequence[Operand], int | None], None]
DEFAULT_TIMEOUT, _LONGEST_TIMEOUT = 2.0, 1000.0  # seconds
_GRACE = 1e-3  # seconds, about a thousand times what a copy takes


def with_all_parameters(program: Program) -> Program:
    """The same code as a plain program, whose last parameters are those of the probes."""
    assert program.probes
    names, metadata = program.probes.params, program.metadata
    own = (
        Param(n, "pointer", "u8") if n in (formats.REPORT, formats.TIMELINE) else Param(n, "scalar", "i64")
        for n in names
    )
    return replace(program, metadata=replace(metadata, params=(*metadata.params, *own)), probes=None)


def time_limit() -> float:
    text = os.environ.get("GLUON_SANITIZE_TIMEOUT") or str(DEFAULT_TIMEOUT)
    try:
        if 0 < (seconds := float(text)) <= _LONGEST_TIMEOUT:
            return seconds
    except ValueError:
        pass
    raise LaunchError(f"GLUON_SANITIZE_TIMEOUT must be seconds, above 0 and up to {_LONGEST_TIMEOUT:g}, not {text!r}")


class Instrumented:
    """An `Executable` around `run`, which launches `with_all_parameters(program)`."""

    def __init__(self, device: Device, program: Program, run: Run) -> None:
        assert program.probes
        self.device, self.program, self.probes, self._run = device, program, program.probes, run
        self.gpu = device if isinstance(device, Gpu) else None
        self._spare: dict[str, tuple[Memory, bool]] = {}  # the last report, and whether it is still all zeros

    def launcher(self, passed: tuple[bool, ...]) -> None:
        """Raw addresses do not tell where their arrays end."""

    def run(self, grid: Grid, operands: Sequence[Operand], stream: int | None) -> None:
        if 0 in grid:
            return
        queue = self._stream(operands, stream)
        is_captured = bool(self.gpu and self.gpu.is_capturing(queue))
        values: dict[str, Operand] = {}
        with self._timeline(grid, values, queue, is_captured), self._checks(grid, operands, values, queue, is_captured):
            own = [values.get(name, 0) for name in self.probes.params]  # A null pointer has no bytes.
            self._run(grid, [*operands, *own], queue if self.gpu else stream)

    def _stream(self, operands: Sequence[Operand], given: int | None) -> int:
        """The one that the launch would take by itself. The streams of the other arrays are ordered around it."""
        if given is not None or not self.gpu:
            return given or 0
        getters = [view.library.stream_getter(self.gpu.index) for view in arrays_in(operands) if view.place != HOST]
        own, *others = [getter() for getter in getters if getter] or [self.gpu.current_stream()]
        for other in set(others) - {own}:
            self.gpu.order(other, own)
        return own

    @contextmanager
    def _checks(
        self, grid: Grid, operands: Sequence[Operand], values: dict[str, Operand], stream: int, is_captured: bool
    ) -> Iterator[None]:
        if formats.REPORT not in self.probes.params:
            yield
            return
        if is_captured:
            raise LaunchError(
                f"{self.program.metadata.name} is sanitized, so its launch waits for its report, and cannot be "
                "captured in a graph. Launch it outside the capture, or with sanitize=False"
            )
        limit = time_limit()
        values |= _bounds(operands)
        values |= {formats.LIMIT: int(limit * 1e9) // formats.TICK, formats.GRACE: int(_GRACE * 1e9) // formats.TICK}
        size = formats.WORDS_AT + self.probes.cta_bytes * math.prod(grid) * self.program.metadata.num_ctas
        spare, is_clear = self._spare.pop(formats.REPORT, (None, False))  # so that no two threads share it
        report = spare if spare and spare.size >= size else Memory(self.gpu, size)
        if not is_clear or report is not spare:
            report.clear(size, stream)
        values[formats.REPORT] = report.view

        def fault() -> KernelFault | None:
            written = report.read(0, formats.WORDS_AT, stream)
            self._spare[formats.REPORT] = report, written == bytes(size)  # never, if barriers follow
            return faults.explain(self.program, operands, written, limit)

        try:
            yield
        except KernelFault as later:  # The emulator may object to what follows the first fault.
            if first := fault():
                raise first from later
            raise
        if first := fault():
            raise first

    @contextmanager
    def _timeline(self, grid: Grid, values: dict[str, Operand], stream: int, is_captured: bool) -> Iterator[None]:
        values |= {formats.TIMELINE: None, formats.STEP: 1}
        is_timed = formats.TIMELINE in self.probes.params
        record = recording.start(self.device, self.program, grid, is_captured) if is_timed else None
        if record is None:
            yield
            return
        (memory := Memory(self.gpu, record.size, pooled=True)).clear(record.header_bytes, stream)
        values |= {formats.TIMELINE: memory.view, formats.CAPACITY: record.capacity}
        values |= {formats.STEP: record.step, formats.CLUSTERS: record.clusters}
        yield
        record.submit(memory.read)


def _bounds(operands: Sequence[Operand]) -> dict[str, Operand]:
    """They count from each argument's address, so they also hold for a copy of a host array on the GPU."""
    values: dict[str, Operand] = {}
    for index, operand in enumerate(operands):
        view = operand.base if isinstance(operand, DescriptorView) else operand
        if not isinstance(view, ArrayView):
            continue
        storage = range((1 << 63) - 1) if getattr(view.owner, "has_unknown_extent", False) else view.storage()
        before = values[f"{formats.BEFORE}{index}"] = view.address - storage.start
        values[f"{formats.SIZE}{index}"] = len(storage)
        if isinstance(operand, DescriptorView):
            reach = _reach(operand.geometry.shape, operand.geometry.strides) * view.itemsize
            values[f"{formats.OVERHANGS}{index}"] = int(before + reach > len(storage))
    return values


def _reach(shape: Sequence[int], strides: Sequence[int]) -> int:
    """The elements from a descriptor's first to the end of its last. Its strides are never negative."""
    return 1 + sum((extent - 1) * stride for extent, stride in zip(shape, strides))
