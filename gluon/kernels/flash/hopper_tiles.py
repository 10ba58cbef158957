"""The tiles of Hopper's forward pass, and the order in which persistent programs take them.

A schedule has `start()` and `next()`, which give it moved on, `more()`, and `place()`. Where all sequences are alike,
every partition follows the same `Walk`. Otherwise the loading warp is a `Dealer`: it draws tiles from a counter as it
gets to them, and tells the others through a ring, which they read as a `Hand`.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import gluon
import gluon.language as gl
from gluon.kernels import replays
from gluon.kernels.arrays import workspace
from gluon.kernels.flash.divisors import Divisor, divide, divisor
from gluon.kernels.flash.sequence import Sequence
from gluon.language.nvidia import hopper
from gluon.pipeline import Channel

SORTED_ROUNDS = 4  # of single tiles at the end of a `Walk`; with fewer, the programs finish further apart


class Route(NamedTuple):
    """The numbers of a `Walk`, in tiles unless they say otherwise."""

    tiles: int
    per_head: Divisor
    pairs: int  # of tiles, at the start
    sorted_from: int
    sorted_heads: Divisor


class Deck(NamedTuple):
    """The numbers of a `Dealer`."""

    section: Divisor  # it hands out the tiles of this many heads together
    draws: int  # whether there can be more tiles than programs


class Grid(NamedTuple):
    """How a problem is cut into tiles."""

    batches: int
    heads: Divisor  # with tiles of their own: those of q, or of k if a tile holds a whole group
    sharing: Divisor  # how many of those share a head of k
    parts: Divisor | None  # of the keys
    order: Route | Deck
    passing: int  # whether keys that are read once are the first to leave L2


def plan_route(heads: int, per_head: int, parts: int, programs: int, is_uneven: bool) -> Route:
    """`heads` counts those of all sequences."""
    tiles = heads * per_head
    if not is_uneven or parts > 1:
        return Route(tiles * parts, divisor(per_head), 0, tiles, divisor(1))
    paired = max(heads - gluon.cdiv(SORTED_ROUNDS * programs, per_head), 0)
    paired -= paired * per_head % 2
    return Route(tiles, divisor(per_head), paired * per_head // 2, paired * per_head, divisor(max(heads - paired, 1)))


@gluon.aggregate
class Place:
    batch: gl.tensor
    head: gl.tensor
    row: gl.tensor
    part: gl.tensor


@gluon.aggregate
class Tile:
    """A block of queries, which visits `blocks.at(i)` for i from `first` to `end`.

    The pipeline has no way round a tile, so one that sees no key visits a block past the last key.
    """

    place: Place
    sequence: Sequence
    kv_head: gl.tensor
    blocks: Any
    first: gl.tensor
    end: gl.tensor
    N: gl.constexpr

    @gluon.jit
    def column(self, i):
        return self.blocks.at(i) * self.N

    @gluon.jit
    def first_column(self):
        return gl.where(self.first < self.end, self.blocks.at(self.first), gl.cdiv(self.sequence.keys, self.N)) * self.N


@gluon.aggregate
class Work:
    """With a `tiling.group` above 1, the rows of a tile are all heads of a group for one query after another."""

    rules: tuple
    grid: tuple
    tiling: gl.constexpr

    @gluon.jit
    def parts(self):
        return 1 if self.grid.parts is None else self.grid.parts.value

    @gluon.jit
    def split(self, number):
        """The number of a tile before its keys were split, and its part of them."""
        return (number, 0) if self.grid.parts is None else divide(number, self.grid.parts)

    @gluon.jit
    def tiles_per_head(self, batch):
        return gl.cdiv(Sequence.find(self.rules, batch, 0).queries * self.tiling.group, self.tiling.rows)

    @gluon.jit
    def tile(self, place):
        T: gl.constexpr = self.tiling
        kv_head = divide(place.head, self.grid.sharing)[0]
        sequence = Sequence.find(self.rules, place.batch, kv_head)
        blocks = sequence.key_blocks(place.head, place.row // T.group, T.queries, T.keys)
        first, end = 0, blocks.count
        if self.grid.parts is not None:
            first = divide(place.part * blocks.count, self.grid.parts)[0]
            end = divide((place.part + 1) * blocks.count, self.grid.parts)[0]
        return Tile(place, sequence, kv_head, blocks, first, end, T.keys)


@gluon.aggregate
class Walk:
    """Jobs go to the programs forwards and backwards in turn, which evens out costs that fall steadily.

    Tiles are numbered by head, so that keys and values stay in L2. If their costs differ, the first jobs are pairs of a
    long and a short tile, and the tiles of the last heads come singly, from the longest to the shortest.
    """

    work: Work
    number: gl.tensor
    stride: gl.tensor  # from this job to the program's next

    @gluon.jit
    def at(self, job, stride):
        return Walk(self.work, job + min(job, self.work.grid.order.pairs), stride)

    @gluon.jit
    def start(self):
        return self.at(gl.program_id(0), 2 * (gl.num_programs(0) - gl.program_id(0)) - 1)

    @gluon.jit
    def next(self):
        number, pairs = self.number, self.work.grid.order.pairs
        far = self.at(max(number >> 1, number - pairs) + self.stride, 2 * gl.num_programs(0) - self.stride)
        stays = (number < 2 * pairs) & (number & 1 == 0)
        return Walk(self.work, gl.where(stays, number + 1, far.number), gl.where(stays, self.stride, far.stride))

    @gluon.jit
    def more(self):
        return self.number < self.work.grid.order.tiles

    @gluon.jit
    def place(self):
        work, route = self.work, self.work.grid.order
        number, part = work.split(self.number)
        head, turn = divide(min(number, route.sorted_from), route.per_head)
        rank, later = divide(max(number - route.sorted_from, 0), route.sorted_heads)
        row = gl.where(turn & 1 == 0, route.per_head.value - 1 - rank - (turn >> 1), turn >> 1)
        return Place(*divide(head + later, work.grid.heads), row * work.tiling.rows, part)


@gluon.constexpr_function
def everywhere(warps):
    """Every thread holds all four numbers of a place."""
    return gl.BlockedLayout([4], [32], [warps], [0])


@gluon.aggregate
class Dealer:
    """Tiles are numbered by sequence, then by section of heads, and then from the last rows to the first.

    So the longest causal tiles start early, while the keys and values in use stay within L2.
    """

    work: Work
    counter: gl.tensor
    ring: Channel
    dealt: Place
    before: gl.tensor  # the tiles of the sequences before that of `dealt`

    @gluon.jit
    def start(self):
        return self.deal(gl.program_id(0))

    @gluon.jit
    def next(self):
        draws = self.work.grid.order.draws != 0
        return self.deal(gl.num_programs(0) + gl.where(draws, gl.atomic_add(self.counter, 1, draws, "relaxed"), 0))

    @gluon.jit
    def more(self):
        return self.dealt.batch < self.work.grid.batches

    @gluon.jit
    def place(self):
        return self.dealt

    @gluon.jit
    def deal(self, number):
        """The numbers only grow, so the search for the sequence goes on from the last one."""
        work, grid, batch, before = self.work, self.work.grid, self.dealt.batch, self.before
        count, across = work.tiles_per_head(batch), grid.heads.value * work.parts()
        while batch < grid.batches and number >= before + count * across:
            batch, before = batch + 1, before + count * across
            count = work.tiles_per_head(min(batch, grid.batches - 1))
        index, part = work.split(number - before)
        (turn, head), count = divide(index, grid.order.section), max(count, 1)
        head += turn // count * grid.order.section.value
        place = Place(batch, head, (count - 1 - turn % count) * work.tiling.rows, part)

        slot, ring = self.ring.acquire()
        i = gl.arange(0, 4, everywhere(1))
        slot.buffer.store(gl.where(i < 2, gl.where(i == 0, batch, head), gl.where(i == 2, place.row, part)))
        slot.commit()
        return Dealer(work, self.counter, ring, place, before)


@gluon.aggregate
class Hand:
    work: Work
    ring: Channel
    dealt: Place

    @gluon.jit
    def start(self):
        return self.next()

    @gluon.jit
    def next(self):
        slot, ring = self.ring.wait()
        numbers = slot.buffer.load(everywhere(4))
        slot.release()
        return Hand(self.work, ring, Place(numbers[0], numbers[1], numbers[2], numbers[3]))

    @gluon.jit
    def more(self):
        return self.dealt.batch < self.work.grid.batches

    @gluon.jit
    def place(self):
        return self.dealt


@gluon.jit
def clear_kernel(counter):
    hopper.launch_dependents()
    gl.store(counter, 0)


def new_counter(like: Any, deck: Deck) -> Any:
    """For a `Dealer`. Each call has its own, so streams and graphs share nothing."""
    counter = workspace(like, (1,), "i32")
    if deck.draws:
        replays.launch(clear_kernel, (1,), counter, num_warps=1)
    return counter


@gluon.jit
def schedules(work, counter):
    """That of the loading warp, and that of the warpgroups."""
    if counter is None:
        return Walk(work, 0, 0), Walk(work, 0, 0)
    else:
        places = gl.allocate_shared_memory(gl.int32, [2, 4], gl.SwizzledSharedLayout(1, 1, 1, [0]))
        ring, origin = Channel.over([places], 4 * work.tiling.warpgroups), Place(0, 0, 0, 0)
        return Dealer(work, counter, ring, origin, 0), Hand(work, ring, origin)
