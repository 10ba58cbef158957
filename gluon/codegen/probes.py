"""What the profiler and the sanitizer share: numbered probes, and parameters that the host fills in by name."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from gluon.codegen.values import GLOBAL, Reg, const
from gluon.core.location import Location
from gluon.layouts import gf2
from gluon_runtime.probes import formats
from gluon_runtime.program import Frame, Probe, Probes

if TYPE_CHECKING:
    from gluon.codegen.emitter import Emitter


def frame(location: Location) -> Frame:
    return Frame(location.file, location.line, location.function, location.source.strip())


class ProbeTable:
    def __init__(self) -> None:
        self.parameters: dict[str, Reg] = {}
        self.partitions: list[str] = []  # that have a timeline
        self.groups: list[tuple[tuple[int, int], ...]] = []
        self.cta_bytes = 0
        self._numbers: dict[Probe, int] = {}

    def parameter(self, name: str) -> Reg:
        type = GLOBAL if name in (formats.REPORT, formats.TIMELINE) else "i64"
        return self.parameters.setdefault(name, Reg(type, f"%probe{len(self.parameters)}"))

    def number(self, kind: str, name: str, at: Location, partition: str, **facts: Any) -> int:
        probe = Probe(kind, name, tuple(map(frame, at.chain())), partition, **facts)
        return self._numbers.setdefault(probe, len(self._numbers))

    def finished(self) -> Probes | None:
        if not self.parameters:
            return None
        return Probes((*self.parameters,), (*self._numbers,), (*self.partitions,), self.cta_bytes, (*self.groups,))


def cluster_index(e: Emitter) -> Reg:
    """Of 64 bits, with x fastest. A CTA that is in no cluster counts as one."""
    programs = gf2.log2(e.cluster_ctas // e.unit.module.num_ctas)
    index = const("i64", 0)
    for axis in (2, 1, 0):
        id, extent = (e.lshr(each, 0 if axis else programs) for each in (e.program_id(axis), e.num_programs(axis)))
        index = e.add(e.mul(index, e.resize(extent, "i64")), e.resize(id, "i64"))
    return index


def rank(e: Emitter) -> Reg:
    """The CTA's place in its cluster, of 64 bits."""
    return e.resize(e.cta_in_cluster(), "i64") if e.cluster_ctas > 1 else const("i64", 0)
