"""Recording a timeline, in the first warp of each partition.

The edges of a stretch without branches form a group. Lane i keeps the clock of the group's edge i, and after the last
the lanes store them all with one instruction. A store at each edge would stall the next edge for some 25 cycles, until
it had read its registers. They go straight to global memory, so a kernel may fill shared memory. The warps that do not
record start with a count past the capacity.
"""

from __future__ import annotations

from dataclasses import dataclass

from gluon.codegen.emitter import Emitter
from gluon.codegen.probes import cluster_index, rank
from gluon.codegen.registry import lowers
from gluon.codegen.values import Reg, i32
from gluon.ir.nodes import Op
from gluon.ir.ops.probes import PEERS, edge, timeline
from gluon_runtime.probes import formats

_SILENT = 1 << 31  # in the count of a warp that does not record
_NONE = i32(0)


@dataclass
class Recorder:
    partition: str
    edges: Reg
    count: Reg  # a variable
    times: Reg = _NONE  # of the current group, one in each lane


def _place(e: Emitter, partition: str) -> tuple[Reg, Reg, Reg]:
    """Whether this CTA is recorded, and the addresses of the partition's header and edges."""
    table = e.unit.probes
    step, clusters = (e.resize(table.parameter(name), "i32") for name in (formats.STEP, formats.CLUSTERS))
    cluster = cluster_index(e)
    low = e.resize(cluster, "i32")
    nth = e.binary("udiv", low, step)
    is_chosen = e.all_of(e.compare("eq", e.resize(e.mul(nth, step), "i64"), cluster), e.compare("ult", nth, clusters))
    cta = e.add(e.mul(nth, e.cluster_ctas), e.resize(rank(e), "i32"))
    own = e.add(e.mul(cta, len(table.partitions)), table.partitions.index(partition))
    start = table.parameter(formats.TIMELINE)
    edges = e.advance(start, e.mul(clusters, e.cluster_ctas * len(table.partitions)), formats.HEADER.size)
    edges = e.advance(edges, e.mul(own, _capacity(e)), formats.EDGE.size)
    return is_chosen, e.advance(start, own, formats.HEADER.size), edges


def _capacity(e: Emitter) -> Reg:
    return e.resize(e.unit.probes.parameter(formats.CAPACITY), "i32")


def _store_words(e: Emitter, header: Reg, first: int, *words: Reg) -> None:
    for position, word in enumerate(words, first):
        e.store(word, e.advance(header, i32(position), 8))


@lowers(timeline)
def _timeline(e: Emitter, op: Op) -> None:
    """A worker may run many times, so its count outlives it, and only its first start is stored."""
    table, partition = e.unit.probes, op.attrs["partition"]
    if not table.partitions:
        ends = (each for each in e.function.body.walk() if each.kind is timeline)
        table.partitions = list(dict.fromkeys(each.attrs["partition"] for each in ends))
    if op.attrs["opens"]:
        is_chosen, header, edges = _place(e, partition)
        records, count = e.all_of(is_chosen, e.compare("eq", e.warp, 0)), e.variable("i32")
        e.recorders.append(Recorder(partition, edges, count))
        e.store(start := e.select(records, e.load("i32", count), i32(_SILENT)), count)
        e.when(
            e.compare("eq", e.or_(start, e.thread), 0), lambda: _store_words(e, header, 0, e.cycles(), e.nanoseconds())
        )
        return
    total = e.load("i32", e.recorders.pop().count)

    def close() -> None:
        _store_words(e, _place(e, partition)[1], 2, e.cycles(), e.nanoseconds(), e.resize(total, "i64"))

    e.when(e.and_(e.compare("ult", total, _SILENT), e.compare("eq", e.thread, 0)), close)


@lowers(edge)
def _edge(e: Emitter, op: Op) -> None:
    """The count goes on past the capacity, which tells the host how much was lost."""
    recorder, attrs, table = e.recorders[-1], op.attrs, e.unit.probes
    place, size = attrs["place"], attrs["group"]
    probe = table.number(attrs["category"], attrs["name"], op.location, recorder.partition, peers=PEERS[op])
    table.edges.append(2 * probe + (not attrs["opens"]))
    if attrs["reads"]:
        recorder.times = e.clock_from_thread(place, recorder.times)
    if place == size - 1:
        count = e.load("i32", recorder.count)
        e.store(e.add(count, size), recorder.count)
        index, number = e.add(count, e.thread), e.add(e.thread, len(table.edges) - size)
        fits = e.and_(e.compare("ult", e.thread, size), e.compare("ult", index, _capacity(e)))
        pointer = e.advance(recorder.edges, e.resize(index, "i64"), formats.EDGE.size)
        e.store_pair_if(fits, pointer, number, recorder.times)
