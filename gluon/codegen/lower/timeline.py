"""Recording a timeline, in the first thread of each partition.

An edge only reads the clock. Those of a stretch without branches form a group, which is stored after its last edge,
16 bytes at a time: a store at each edge would stall the next one for some 25 cycles. They go straight to global memory,
so a kernel may fill shared memory. The warps that do not record start with a count past the capacity. All lanes keep
the same count, so that addresses need no vector unit: an IMAD.WIDE in a loop of wgmmas slows it by 5%.
"""

from __future__ import annotations

from dataclasses import dataclass, field

from gluon.codegen.emitter import Emitter
from gluon.codegen.probes import cluster_index, rank
from gluon.codegen.registry import lowers
from gluon.codegen.values import Reg, i32
from gluon.ir.nodes import Op
from gluon.ir.ops.probes import PEERS, edge, timeline
from gluon_runtime.probes import formats

_SILENT = 1 << 31  # in the count of a warp that does not record


@dataclass
class Recorder:
    partition: str
    edges: Reg
    count: Reg  # a variable
    times: list[Reg] = field(default_factory=list)  # that the current group has read
    group: list[tuple[int, int]] = field(default_factory=list)  # as in `Probes.groups`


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
    edges = e.advance(edges, e.mul(own, e.add(_capacity(e), formats.MOST_IN_GROUP)), formats.EDGE_BYTES)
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
    recorder, attrs = e.recorders[-1], op.attrs
    probe = e.unit.probes.number(attrs["category"], attrs["name"], op.location, recorder.partition, peers=PEERS[op])
    if attrs["reads"]:
        recorder.times.append(e.clock())
    recorder.group.append((2 * probe + (not attrs["opens"]), len(recorder.times)))
    if attrs["is_last"]:
        _store_group(e, recorder)


def _store_group(e: Emitter, recorder: Recorder) -> None:
    """The count goes on past the capacity, which tells the host how much was lost."""
    groups, count = e.unit.probes.groups, e.load("i32", recorder.count)
    e.store(e.add(count, len(recorder.group)), recorder.count)
    fits = e.and_(e.compare("eq", e.thread, 0), e.compare("ult", count, _capacity(e)))
    start = e.advance(recorder.edges, e.resize(e.mul(count, formats.EDGE_BYTES), "i64"))  # with no wide product
    words = [i32(len(groups)), *recorder.times]
    words += words[-1:] * (len(words) % 4 == 3)  # no store takes three
    for at in range(0, len(words), 4):
        e.store_words_if(fits, e.advance(start, i32(at), 4), words[at : at + 4])
    groups.append((*recorder.group,))
    recorder.times, recorder.group = [], []
