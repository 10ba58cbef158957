"""Puts an edge at each end of every wait and every scope."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache
from itertools import takewhile

from gluon.core.location import Location
from gluon.ir import ops
from gluon.ir.backend import Backend, Site
from gluon.ir.declare import Trait
from gluon.ir.nodes import Block, Module, Op
from gluon.ir.ops.probes import PEERS, edge, timeline
from gluon.ir.queries import CONTROL, is_pure, walk_sites
from gluon.ir.rewrite import Rewriter, append, make, prepend
from gluon.ir.types import TensorType
from gluon.ir.verify import function_site
from gluon.passes.instrument.scopes import Scope, scopes_of
from gluon.passes.instrument.waits import OWN_WARPS, Peers, partitions, wait_kind
from gluon_runtime.probes.formats import MOST_IN_GROUP


def add_timeline(module: Module, backend: Backend) -> None:
    entry = module.entry
    names, edges = partitions(entry), _Edges(module, backend)
    edges.mark(entry.body, frozenset())
    for block in entry.body.blocks():
        _group(block)
    for body, name in names.items():
        at = body.terminator.location
        prepend(body, make(timeline, [], None, at, partition=name, opens=True))
        append(body, make(timeline, [], None, at, partition=name, opens=False))


class _Edges:
    def __init__(self, module: Module, backend: Backend) -> None:
        entry = module.entry
        self.backend, self.peers = backend, Peers(entry)
        self.sites: dict[Op, Site] = dict(walk_sites(entry.body, function_site(module, entry, backend.target)))
        self.scopes = cache(self._whole_scopes)

    def _pair(self, at: Location, kind: str, name: str, peers: tuple[str, ...] = ()) -> list[Op]:
        facts = {"category": kind, "name": name, "reads": True, "is_last": False}
        return [make(edge, [], None, at, PEERS(peers), opens=opens, **facts) for opens in (True, False)]

    def _wait(self, op: Op) -> list[Op]:
        """The edges around `op`, if it waits. The lanes of a single warp do not wait for one another."""
        site = self.sites[op]
        if kind := wait_kind(op):
            peers = self.peers.of(op)
        elif op.kind.queue == "wgmma" and op.kind.traits & Trait.COMMITS:  # Issuing stalls while their queue is full.
            kind, peers = "mma", ("the tensor cores",)
        elif op.kind not in CONTROL and self.backend.scratch_bytes(op, site):
            kind, peers = "exchange", (OWN_WARPS,)
        else:
            return []
        is_alone = site.num_warps == 1 and peers == (OWN_WARPS,)
        return [] if is_alone else self._pair(op.location, kind, self.peers.describe(op), peers)

    def _whole_scopes(self, op: Op) -> list[Scope]:
        """Those that hold all of `op`. After a `return` inside a scope, a branch also holds all that follows."""
        own = scopes_of(op)
        for region in op.regions if op.kind is ops.if_ else ():
            for inner in filter(_is_work, region.ops):
                own = list(takewhile(self.scopes(inner).__contains__, own))
        return own

    def _runs(self, work: list[Op], around: frozenset[Scope]) -> Iterator[tuple[Scope, Op, Op]]:
        """The first and last operation of each stretch in a scope, outer ones first.

        Arithmetic that the passes have moved into a stretch does not end it.
        """

        def outermost(op: Op) -> Scope | None:
            return next((scope for scope in self.scopes(op) if scope not in around), None)

        start = 0
        while start < len(work):
            end = start
            if scope := outermost(work[start]):
                for at in range(start + 1, len(work)):
                    if (other := outermost(work[at])) == scope:
                        end = at
                    elif other or not is_pure(work[at]):
                        break
                yield scope, work[start], work[end]
                yield from self._runs(work[start : end + 1], around | {scope})
            start = end + 1

    def mark(self, block: Block, around: frozenset[Scope]) -> None:
        before: dict[Op, list[Op]] = {op: [] for op in block.ops}
        after: dict[Op, list[Op]] = {op: [] for op in block.ops}
        for scope, first, last in self._runs(list(filter(_is_work, block.ops)), around):
            opening, closing = self._pair(scope.location, "scope", scope.name)
            before[first].append(opening)
            after[last].insert(0, closing)
        rewriter = Rewriter()
        for op in rewriter.over(block):
            if op not in before:
                continue
            for region in op.regions if op.kind in CONTROL else ():
                self.mark(region, around.union(self.scopes(op)))
            wait = self._wait(op)
            rewriter.insert(*before[op], *wait[:1])
            rewriter.insert_after(*wait[1:], *self._join(op), *after[op])

    def _join(self, op: Op) -> list[Op]:
        """At the end of `warp_specialize`, the default partition waits for the workers."""
        if op.kind is not ops.warp_specialize:
            return []
        workers = tuple(self.peers.partition[region.terminator] for region in op.regions[1:])
        opening, closing = self._pair(op.location, "barrier", "the end of warp_specialize", workers)
        append(op.regions[0], opening)
        return [closing]


def _group(block: Block) -> None:
    """Edges with no control flow between them are stored together.

    An interval that opens with nothing but scalar arithmetic since the last edge takes that edge's time.
    """
    groups: list[list[Op]] = [[]]
    is_adjacent = False
    for op in block.ops:
        if op.kind in CONTROL or len(groups[-1]) == MOST_IN_GROUP:
            groups.append([])
        if op.kind is edge:
            op.attrs["reads"] = not (is_adjacent and op.attrs["opens"] and groups[-1])
            groups[-1].append(op)
        is_adjacent = op.kind is edge or (is_adjacent and _is_negligible(op))
    for group in filter(None, groups):
        group[-1].attrs["is_last"] = True


def _is_negligible(op: Op) -> bool:
    return is_pure(op) and not any(isinstance(operand.type, TensorType) for operand in op.operands)


def _is_work(op: Op) -> bool:
    """Constants are shared and hoisted, so where they stand says nothing."""
    return not op.kind.traits & Trait.TERMINATOR and bool(op.operands or not is_pure(op))
