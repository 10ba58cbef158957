"""Turns branches between the blocks of a region, which is how Triton writes early returns, into nested ifs.

A block is read once all branches to it have been, at the innermost point that they have in common. If other paths also
pass that point, a flag says whether to run it. So no block is copied, and the blocks may come in any order in the text.
"""

from __future__ import annotations

from bisect import bisect_right
from collections import Counter, defaultdict
from typing import TYPE_CHECKING, NamedTuple

from gluon.core.dtypes import int1
from gluon.ir import ops
from gluon.ir.declare import OpKind
from gluon.ir.nodes import Block, Op, Value

if TYPE_CHECKING:
    from gluon.ir.text.parser import Parser

_END = ""  # the label of the region's end


class Branch(NamedTuple):
    """`cf.br` with one target, or `cf.cond_br` with two."""

    condition: Value | None
    targets: list[tuple[str, list[Value]]]
    position: int


class Way(NamedTuple):
    """Some of the branches to one label: whether one of them was taken (None if that is certain), and its values."""

    taken: Value | None
    values: list[Value]
    branches: int = 1


Ways = dict[str, Way]


class Structurer:
    def __init__(self, parser: Parser, region: int) -> None:
        self.parser = parser
        self.b = parser.builder
        self.labels: dict[str, int] = {}
        self.terminator: Op | None = None
        for position, label in parser.outline.labels[region]:
            if self.labels.setdefault(label, position) != position:
                raise parser.error(f"{label} is defined twice", position)
        self.incoming = self._count_incoming(parser.outline.jumps[region])

    def _count_incoming(self, jumps: list[tuple[int, str]]) -> Counter[str]:
        """The branches to each label from the blocks that can be reached. The parser is at the end of the first."""
        starts, order = list(self.labels.values()), [_END, *self.labels]
        successors = defaultdict(list)
        for position, label in jumps:
            if label not in self.labels:
                raise self.parser.error(f"{label} is not defined", position)
            successors[order[bisect_right(starts, position)]].append(label)
        incoming: Counter[str] = Counter()
        pending = [order[bisect_right(starts, self.parser.position - 1)]]
        while pending:
            for label in successors.pop(pending.pop(), ()):
                incoming[label] += 1
                pending.append(label)
        return incoming

    def run(self, branch: Branch) -> None:
        """Finishes the current block, which ends in `branch`."""
        ways = self._settle(self._leave(branch))
        if list(ways) != [_END] or self.terminator is None:
            raise self.parser.error("branches that form a loop are not supported", branch.position, "use scf.while")
        kind: OpKind = self.terminator.kind
        self.b.location = self.terminator.location
        self.b.create(kind, *kind.group(ways[_END].values, self.terminator.segments), **self.terminator.attrs)

    def _leave(self, branch: Branch | None) -> Ways:
        if branch is None:
            last = self.b.block.ops.pop()
            if self.terminator and self.terminator.kind is not last.kind:
                raise self.parser.error(f"the region ends in both {last.kind} and {self.terminator.kind}")
            self.terminator = last
            return {_END: Way(None, last.operands)}
        arms = [{label: Way(None, values)} for label, values in branch.targets]
        return arms[0] if branch.condition is None else self._choose(branch.condition, arms, branch.position)

    def _ready(self, ways: Ways) -> str | None:
        return next((label for label, way in ways.items() if way.branches == self.incoming[label]), None)

    def _settle(self, ways: Ways) -> Ways:
        """Reads the blocks to which all branches are among `ways`."""
        while label := self._ready(ways):
            way = ways.pop(label)
            if way.taken is None:
                ways = self._leave(self.parser.labelled_block(self.labels[label], way.values))
            else:
                ways = self._choose(way.taken, [{label: way._replace(taken=None)}, ways], self.labels[label])
        return ways

    def _choose(self, condition: Value, arms: list[Ways], position: int) -> Ways:
        """An if whose results tell which way its arms left, and with what values."""
        regions = [Block(), Block()]
        for index, region in enumerate(regions):
            with self.parser.scope(), self.b.inside(region):
                arms[index] = self._settle(arms[index])
        self.b.location = self.parser.where(position)
        union = arms[0] | arms[1]
        for region, arm in zip(regions, arms):
            with self.b.inside(region):
                self.b(
                    ops.yield_, [v for label in union for v in self._report(arm.get(label), union[label], len(union))]
                )
        results = iter(self.b(ops.if_, condition, regions=regions))
        return {
            label: Way(
                next(results) if len(union) > 1 else None,
                [next(results) for _ in way.values],
                sum(arm[label].branches for arm in arms if label in arm),
            )
            for label, way in union.items()
        }

    def _report(self, way: Way | None, model: Way, choices: int) -> list[Value]:
        values = way.values if way else [self.b(ops.poison, result=value.type) for value in model.values]
        if choices == 1:
            return values
        return [way.taken if way and way.taken else self.b.constant(int(way is not None), int1), *values]
