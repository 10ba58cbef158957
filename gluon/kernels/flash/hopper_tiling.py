"""The rule that chooses the tiles, buffers and splits of Hopper's forward pass. Its constants are from an H100."""

from __future__ import annotations

import math
from functools import lru_cache
from typing import NamedTuple

import gluon
from gluon.kernels.flash import splits
from gluon.kernels.flash.problem import Problem
from gluon_runtime.elements import ITEMSIZE

SHARED_MEMORY = 225 << 10  # what the barriers and the small buffers leave
FEW_QUERIES = 64
STREAMED_BLOCK = 32 << 10  # bytes of K and V; where memory is the bound, larger ones only lengthen the start and end
# Narrower blocks, each with the most keys for which it is tried. Every one is a kernel to compile, so they are few.
SHORT_BLOCKS = {80: 80, 112: 336}


class Tiling(NamedTuple):
    """All that the kernel is compiled for."""

    warpgroups: int
    keys: int  # of a block
    depth: int  # the head size, padded for wgmma
    columns: int  # likewise that of v
    itemsize: int
    widens: bool = False  # whether V comes in fp8 and is multiplied in fp16; see hopper_fp8.py
    group: int = 1  # heads that share the rows of a tile
    stages: int = 2
    q_stages: int = 1
    piece: int = 0  # columns of the output that go out in one TMA store; 0 if the threads store it
    box: int = 0  # keys that one TMA copy loads
    pulls_back: bool = False  # see hopper_keys.py
    several_masks: bool = True  # whether a block other than a tile's first may need the mask
    reads_once: bool = False  # whether only one tile reads each key
    loader_registers: int = 40

    @property
    def rows(self) -> int:
        return 64 * self.warpgroups

    @property
    def queries(self) -> int:
        """The most that a tile's rows reach into."""
        return self.rows // self.group if self.rows % self.group == 0 else gluon.cdiv(self.rows - 1, self.group) + 1

    @property
    def width(self) -> int:
        return buffer_width(self.depth, self.itemsize)

    @property
    def value_width(self) -> int:
        return buffer_width(self.columns, self.itemsize)

    @property
    def p_itemsize(self) -> int:
        return 2 if self.widens else self.itemsize

    @property
    def lift(self) -> int:
        """In e4m3 the peak gets the weight `2 ** lift`, or most weights would be subnormal."""
        return 8 if self.p_itemsize == 1 else 0

    @property
    def worker_registers(self) -> tuple[int, ...]:
        if self.warpgroups == 3:
            return 160, 160, 32
        return (*[(504 - self.loader_registers) // 2] * (self.warpgroups - 1), self.loader_registers)

    @property
    def shared_memory(self) -> int:
        inputs = self.q_stages * self.rows * self.width + self.stages * self.keys * (self.width + self.value_width)
        widened = self.widens * self.warpgroups * self.keys * self.value_width
        return inputs * self.itemsize + 2 * (widened + self.rows * self.piece)


def rounded(size: int, step: int) -> int:
    return gluon.cdiv(size, step) * step


def buffer_width(size: int, itemsize: int) -> int:
    """TMA is slowed by each box that it cuts a row into. Boxes have 128 bytes where there is room, or else 64."""
    return rounded(size, 64 if itemsize == 1 or size <= 128 else 32)


def count_tiles(problem: Problem, tiling: Tiling) -> int:
    """Without split keys. For packed sequences it is a bound."""
    heads = problem.heads // tiling.group
    if problem.packed:
        return heads * (problem.q.shape[2] * tiling.group // tiling.rows + problem.batches)
    return heads * problem.batches * gluon.cdiv(problem.queries * tiling.group, tiling.rows)


@lru_cache
def with_widest_block(tiling: Tiling) -> Tiling:
    """A thread holds the output, the scores, P and some 3/8 of the weights, besides all its scalars."""

    def fits(each: Tiling) -> bool:
        registers = each.columns / 2 + each.keys * (5.5 + each.p_itemsize) / 8
        block = each.keys * (each.depth + each.columns) * each.itemsize
        if each.warpgroups == 1:
            return block <= STREAMED_BLOCK and registers <= 188
        has_room = each._replace(piece=32).shared_memory <= SHARED_MEMORY
        return has_room and registers <= (188 if each.warpgroups == 2 else 152)

    sizes = (128, 96, 64) if tiling.warpgroups > 1 and tiling.itemsize == 2 else (128, 64, 32)
    return next(filter(fits, (tiling._replace(keys=keys) for keys in sizes)))


def choose_blocks(problem: Problem, programs: int) -> Tiling:
    """The rows and keys of a tile."""
    itemsize, is_few = ITEMSIZE[problem.dtype], problem.queries <= FEW_QUERIES
    # Few queries leave most rows of a tile empty, so the heads that share keys fill them.
    group = problem.group if is_few and problem.mask_mod is None else 1
    sizes = rounded(problem.head_size, 32 // itemsize), rounded(problem.value_size, 16)
    widens = itemsize == 1 and (problem.cached or is_few)
    tiling = with_widest_block(Tiling(1 if problem.queries * group <= 64 else 2, 0, *sizes, itemsize, widens, group))
    return refined(problem, tiling, programs) if problem.is_plain and itemsize == 2 and not is_few else tiling


def refined(problem: Problem, tiling: Tiling, programs: int) -> Tiling:
    """Dense problems take the tile that wastes least. With small heads, a third warpgroup hides more softmax."""

    def cost(each: Tiling) -> float:
        """The rows of the busiest program times their keys, with the overheads of blocks and of tiles."""
        rows = gluon.cdiv(count_tiles(problem, each), programs) * each.rows
        speed = 1.08 if each.warpgroups == 3 else 1
        return rows * (gluon.cdiv(problem.keys, each.keys) * (each.keys + 12) + 50) / speed

    choices = [tiling]
    if max(tiling.depth, tiling.columns) <= 96:
        choices.append(with_widest_block(tiling._replace(warpgroups=3)))
    if problem.right is not None:  # taller tiles widen the diagonal
        return choices[-1] if problem.queries >= 6144 else tiling
    narrower = [keys for keys, most in SHORT_BLOCKS.items() if problem.keys <= most][:1]
    choices += [each._replace(keys=keys) for keys in narrower for each in choices if keys < each.keys]
    return min(choices, key=cost)


class Costs(NamedTuple):
    """In microseconds."""

    alone: float  # a block, on a multiprocessor that has the memory to itself
    memory: float  # a block's share of the memory's time
    merging: float  # each part's results


@lru_cache(maxsize=4096)
def best_parts(tiles: int, blocks: int, programs: int, costs: Costs, may_be_shorter: bool) -> int:
    """Tries the numbers of parts that nearly fill some rounds."""

    def one_round(count: int, parts: int) -> float:
        """Latency grows as the memory nears its limit, so the two bounds blend."""
        return count and (costs.alone**4 + (count * costs.memory) ** 4) ** 0.25 * gluon.cdiv(blocks, parts) + 1.2

    def all_rounds(count: int, parts: int) -> float:
        rounds, rest = divmod(count * parts, programs)
        return rounds * one_round(programs, parts) + one_round(rest, parts)

    def cost(parts: int) -> float:
        merging = 0.8 + parts / 24 + (parts + 5) * costs.merging if parts > 1 else 0
        stragglers = all_rounds(gluon.cdiv(tiles, 8), parts) / 4 if may_be_shorter else 0
        return all_rounds(tiles, parts) + stragglers + merging

    filling = (min(max(int(rounds * programs / tiles), 1), blocks) for rounds in (0.5, 1, 2, 3, 4, 5))
    return min(sorted({1, *(gluon.cdiv(blocks, gluon.cdiv(blocks, parts)) for parts in filling)}), key=cost)


def choose_parts(problem: Problem, tiling: Tiling, programs: int) -> int:
    """Into how many parts the keys are split, so that few tiles still keep all multiprocessors busy."""
    tiles, keys = count_tiles(problem, tiling), problem.keys
    if problem.packed:
        tiles = min(tiles, count_tiles(problem._replace(packed=False), tiling))
    if problem.queries > FEW_QUERIES and keys < 4 * problem.queries:
        return splits.choose_parts(problem, 1)
    if problem.left is not None and (problem.right is not None or problem.queries == 1):
        keys = min(keys, problem.left + (problem.right or 0) + tiling.queries)
    sizes = tiling.depth + tiling.columns
    block = tiling.keys * sizes * tiling.itemsize
    readers = problem.group // tiling.group * gluon.cdiv(problem.queries * tiling.group, tiling.rows)
    alone = max(block / 60e3, tiling.warpgroups * tiling.keys * max(sizes, 240) / 50e3)
    costs = Costs(alone, block / readers / 3.1e6, math.prod(problem.q.shape[:3]) * (tiling.columns + 64) / 830e3)
    parts = best_parts(tiles, gluon.cdiv(keys, tiling.keys), programs, costs, problem.cached)
    return splits.choose_parts(problem, parts)


@lru_cache
def with_most_buffers(tiling: Tiling, stages: int, stages_output: bool) -> Tiling:
    pieces = [n for n in (128, 96, 64, 32) if tiling.value_width % n == 0] if stages_output else [0]
    choices = (
        tiling._replace(stages=count, q_stages=q_stages, piece=piece)
        for count in range(stages, 1, -1)
        for q_stages in ((2, 1) if tiling.group == 1 else (1,))
        for piece in pieces
    )
    return next(each for each in choices if each.shared_memory <= SHARED_MEMORY)


def choose_buffers(problem: Problem, tiling: Tiling, parts: int) -> Tiling:
    """The stages and the staging buffer that fit, and what the kernel can leave out."""
    is_plain, box = problem.is_plain, math.gcd(tiling.keys, problem.k.shape[2]) if problem.paged else tiling.keys
    tiling = tiling._replace(
        box=box,
        pulls_back=(problem.packed or problem.cached) and tiling.p_itemsize == 2,
        several_masks=not is_plain or problem.right is not None and bool(tiling.keys % tiling.rows),
        reads_once=tiling.warpgroups == 1 and tiling.group == problem.group,
        loader_registers=24 if is_plain and parts == 1 else 56 if box < tiling.keys else 40,
    )
    if tiling.warpgroups == 1:  # two blocks in flight keep the memory busy, and more only queue
        stages = 3 if tiling.widens else 2
    else:
        stages = 4 if tiling.itemsize == 1 else 3 if max(tiling.depth, tiling.columns) <= 64 else 2
    return with_most_buffers(tiling, stages, tiling.group == parts == 1)


def choose(problem: Problem, programs: int) -> tuple[Tiling, int]:
    """The tiling, and the parts of the keys."""
    tiling = choose_blocks(problem, programs)
    parts = choose_parts(problem, tiling, programs)
    return choose_buffers(problem, tiling, parts), parts
