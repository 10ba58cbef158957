"""Decides a layout for every open tile. Products decide first, and then accesses, from the largest down.

Tiles that elementwise operations and control flow connect form a web, which has one layout. Shape operations link
webs, and pass layouts on. Cheap tiles, such as indices and masks, are in no web: each user gets its own copy.
"""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Callable, Iterable
from math import prod

from gluon.core.errors import CompilationError, located
from gluon.ir import ops
from gluon.ir.backend import Site
from gluon.ir.declare import Trait
from gluon.ir.nodes import Function, Op, Value
from gluon.ir.products import Product
from gluon.ir.queries import is_pure, walk_sites
from gluon.ir.rewrite import Replacements
from gluon.ir.verify import region_site
from gluon.layouts.base import DistributedLayout
from gluon.passes.analysis.axis import Axes
from gluon.passes.layout.auto_layouts import across, is_open
from gluon.passes.layout.costs import Access, is_access, plain_layout
from gluon.passes.layout.operands import pays_in_place

COPIES = (ops.convert_layout, ops.set_auto_layout)
Wish = tuple[Value, DistributedLayout]


def open_among(values: Iterable[Value]) -> list[Value]:
    return [value for value in values if is_open(value)]


def is_link(op: Op) -> bool:
    return op.kind.layouts is not None and op.kind not in COPIES and bool(open_among(op.results))


def find_cheap(function: Function, counts: Callable[[Value], bool] = is_open) -> set[Value]:
    """Of the tiles that `counts` takes, those computed from scalars or from tiles of fewer elements or dimensions."""
    cheap: set[Value] = set()
    for op in function.body.walk():
        if len(op.results) == 1 and counts(op.result) and is_pure(op) and "pure" not in op.attrs:
            tiles = [value for value in op.operands if counts(value)]
            is_source = op.kind in (ops.make_range, ops.splat, ops.constant, ops.broadcast, ops.expand_dims)
            follows = op.kind is ops.trans or (op.kind.traits & Trait.SAME_RESULTS and op.kind is not ops.scan)
            if is_source or (follows and cheap.issuperset(tiles)):
                cheap.add(op.result)
    return cheap


def passed(op: Op, forward: bool, layout: DistributedLayout, site: Site) -> DistributedLayout | None:
    """The layout on the other side of a shape operation, if there is one that holds that tile."""
    found, other = across(op, forward, layout), op.result if forward else op.operands[0]
    try:
        if found is not None:
            found.check_fits(other.type.shape, site.num_warps, site.target.warp_size)
    except CompilationError:
        return None
    return found


class Webs:
    def __init__(self, function: Function, site: Site, cheap: set[Value], staged: set[Op]) -> None:
        self.cheap = cheap
        self._staged = staged
        self.products: dict[Op, Product] = {}
        self.accesses: dict[Op, DistributedLayout] = {}
        self.sites: dict[Value, Site] = {}
        self._function = function
        self._ops = list(walk_sites(function.body, site))
        self._leaders = Replacements()
        self._chosen: dict[Value, DistributedLayout] = {}
        self._asked: set[Wish] = set()  # of cheap tiles
        self._links: dict[Value, list[tuple[Op, bool]]] = defaultdict(list)
        self._feeds: dict[Value, list[Value]] = defaultdict(list)  # the cheap tiles that a web uses
        self._connect()
        self.open = set(open_among(self.sites))  # before any of them gets its layout

    def layout(self, value: Value) -> DistributedLayout:
        return self._known(value) or plain_layout(value.type, self.sites[value])

    def _known(self, value: Value) -> DistributedLayout | None:
        return self._chosen.get(self._leaders.resolve(value))

    def _connect(self) -> None:
        groups: list[list[Value]] = []
        for op, site in self._ops:
            self.sites.update(dict.fromkeys(op.results, site))
            for index, region in enumerate(op.regions):
                self.sites.update(dict.fromkeys(region.args, region_site(op, index, site)))
            if self.cheap.isdisjoint(op.results) and not is_access(op):
                groups += filter(None, map(open_among, _alike(op)))
        members = [[value for value in group if value not in self.cheap] for group in groups]
        for own in members:
            for value in own[1:]:
                if (other := self._leaders.resolve(value)) is not (leader := self._leaders.resolve(own[0])):
                    self._leaders[other] = leader
        for group, own in zip(groups, members):
            if own:
                self._feeds[self._leaders.resolve(own[0])] += [value for value in group if value in self.cheap]
        for op, _ in self._ops:
            if is_link(op) and op.result not in self.cheap:
                self._links[self._leaders.resolve(op.operands[0])].append((op, True))
                self._links[self._leaders.resolve(op.result)].append((op, False))

    def decide(self, choose_product: Callable[[Op, Site, bool], Product]) -> None:
        dots = [(op, site) for op, site in self._ops if op.kind is ops.dot and is_open(op.result)]
        results = {self._leaders.resolve(op.result) for op, _ in dots}
        lefts = {self._leaders.resolve(op["a"]) for op, _ in dots}
        for op, site in dots:
            chained = self._leaders.resolve(op.result) in lefts or self._leaders.resolve(op["a"]) in results
            with located(op.location):
                self.products[op] = choose_product(op, site, chained)
        copies = [op for op, _ in self._ops if op.kind in COPIES]
        given = [(op.operands[0], op.result) for op in copies] + [(op.result, op.operands[0]) for op in copies]
        wishes: list[Wish] = [(op.result, product.acc) for op, product in self.products.items()]
        self._spread(wishes + [(value, other.type.layout) for value, other in given if is_open(value) > is_open(other)])
        axes = self.axes = Axes(self._function).run(self._function)
        found = {op: Access(op, site, axes) for op, site in self._ops if is_access(op) and is_open(op.operands[0])}
        self._decide_operands(found)
        self._decide_rest(found)

    def _decide_operands(self, found: dict[Op, Access]) -> None:
        staged = {op: access.dim for op, access in found.items() if op in self._staged and access.can_be_staged}
        fetched = (op for op, _ in self._ops if op.kind is ops.local_load and op["src"].op in self._staged)
        staged |= {op: op.result.type.rank - 1 for op in fetched}
        for dot, product in self.products.items():
            for index, value in enumerate(dot.operands[:2]):
                if value in self.cheap or self._known(value) is not None:
                    continue
                site, load = self.sites[value], _source_load(value)
                if load in found and value.type.rank == 2:
                    found[load].feed(product, 1 - index if value.op is load else index)
                elif product.takes_registers(index):
                    if pays_in_place(value, product.operand(index), staged, self.cheap, site):
                        self._spread([(value, product.operand(index))])

    def _decide_rest(self, found: dict[Op, Access]) -> None:
        """A tile that no access of its size reaches takes a plain layout, before smaller accesses have their say."""
        turns: dict[Op | Value, tuple[int, int]] = {op: access.urgency for op, access in found.items()}
        turns |= {value: (prod(value.type.shape), 0) for value in open_among(self.sites) if value not in self.cheap}
        for turn in sorted(turns, key=turns.__getitem__, reverse=True):
            if isinstance(turn, Value):
                if self._known(turn) is None:
                    self._spread([(turn, self.layout(turn))])
                continue
            tiles = open_among([*turn.results, *turn.operands[1:], turn.operands[0]])
            beside = next(filter(None, map(self._known, tiles)), None)
            layout = self.accesses[turn] = found[turn].best(beside, turn in self._staged)
            self._spread([(tile, layout) for tile in tiles])

    def _spread(self, wishes: list[Wish]) -> None:
        """The first layout to reach a web stays."""
        pending = deque(wishes)
        while pending:
            value, layout = wish = pending.popleft()
            if value in self.cheap:
                if wish not in self._asked:
                    self._asked.add(wish)
                    pending += self.needs(value, layout)
            elif (leader := self._leaders.resolve(value)) not in self._chosen:
                self._chosen[leader] = layout
                pending += [(tile, layout) for tile in self._feeds.get(leader, ())]
                for op, forward in self._links.get(leader, ()):
                    other = op.result if forward else op.operands[0]
                    if self._known(other) is None and (found := passed(op, forward, layout, self.sites[other])):
                        pending.append((other, found))

    def needs(self, cheap: Value, layout: DistributedLayout) -> list[Wish]:
        """The tiles from which a cheap one is computed in `layout`."""
        op = cheap.op
        assert op is not None
        source = across(op, False, layout) if op.kind.layouts else layout
        assert source is not None
        return [(tile, source) for tile in op.operands if tile in self.open]


def _source_load(operand: Value) -> Op | None:
    """The operation that gives a matrix, or its transpose."""
    op = operand.op
    return op.operands[0].op if op is not None and op.kind is ops.trans else op


def _alike(op: Op) -> list[list[Value]]:
    """The groups of values that `op` wants in one layout."""
    groups = [list(pair) for pair in ops.flows(op)]
    if op.kind in COPIES or op.kind.traits & Trait.SAME_RESULTS:
        groups.append(op.results + op.operands)
    elif op.kind.traits & Trait.SAME_OPERANDS:
        groups.append(op.operands)
    if is_link(op):
        groups.append(op.results)
    elif op.kind is ops.dot:
        groups.append([op.result, op["acc"]])
    elif op.kind is ops.gather:
        groups.append([op.result, op["indices"]] + [op["src"]] * (op["src"].type.shape == op.result.type.shape))
    return groups
