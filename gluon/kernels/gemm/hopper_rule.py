"""Chooses a tiling for Hopper: of those that fit, the one that a model of the chip finds fastest.

Times are in nanoseconds. The constants are fitted to about 5,000 timings of tilings on an H100.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import lru_cache
from itertools import product

import gluon
from gluon.kernels.gemm.hopper_tiles import LINE, MOST_STREAMED_BYTES, ROWS, Tiling, Traits, fitted, places

FEW_TOKENS = 2048  # beyond this, padding M to whole warpgroups costs little
MULTICASTS = ((1, 1), (2, 1), (1, 2), (2, 2), (4, 1), (1, 4))  # CTAs along M, and along N
MOST_CTAS = 8  # of a cluster
MOST_PIECES = 13  # of a tile that is stored during the next one's steps
WIDEST_GRID = 1 << 21  # columns of the result, for CTAs that take one tile each: the grid's second axis is short
SWEPT_TOKENS = 2048  # that walk along N together; half as many where the weights change with the rows

IDLE_CLOCK, POWER_DROOP = 2.09, 0.41  # GHz: the clock falls as more multiprocessors work
ROW_TIME = 0.28  # for TMA to bring a line into shared memory
LATENCY = 600  # of a load, which the ring spreads over its stages
DEEP_RING = 9  # more stages gain nothing
L2_RATE, DRAM_RATE = 19500, 3000  # bytes in a nanosecond
WEIGHT_COST = 3.2  # of reading weights from L2, against the tokens, which are there already
NEIGHBOURS = 0.56  # of the reads of weights that are left where L2 merges those of neighbouring CTAs
UNSAVED = 0.5  # of the saving from multicast of tokens, as a power: L2 would have merged many of those reads
STRADDLING = 1.5  # the cost of rows that do not start on cache lines
OVERLAP = 5.6  # the norm over the times of the resources; the maximum would mean perfect overlap
WAVE_TIME, CTA_TIME, THIN_GAIN = 780, 100, 300  # for each wave; for each CTA of a cluster; of starting early
STORE_TIME, MERGE_TIME, MERGE_LATENCY = 0.04, 0.13, 160  # for each element of a tile, and once


def counts(tiling: Tiling, traits: Traits) -> tuple[int, int]:
    """The tiles of whole clusters along M, over all groups, and along N. A group of rows ends in mid-tile."""
    rows, columns = gluon.cdiv(traits.m, tiling.covered[0]), gluon.cdiv(traits.n, tiling.covered[1])
    if traits.grouping == "m":
        return max(rows + traits.groups // 2, min(traits.groups, traits.m)), columns
    return rows * traits.groups, columns


def _depth(traits: Traits) -> int:
    """A tile's extent along K, on average."""
    return traits.k // traits.groups if traits.grouping == "k" else traits.k


def _step_times(tiling: Tiling, traits: Traits, load: float) -> tuple[float, float]:
    """Of the tensor cores, and of the ring. `load` is the share of the multiprocessors that work."""
    m, n = tiling.m, tiling.n
    # Shared memory bounds a wgmma of under 64 columns. Moving operands costs power, so clock rate.
    multiplying = (m * max(n, 32 + n / 2) + 4 * (m + n)) / 32 / (IDLE_CLOCK - POWER_DROOP * load)
    if tiling.precise or traits.spans:  # a warpgroup adds up each product before it starts the next
        multiplying = multiplying * (1.6 if m == ROWS else 1.05) + 80
    filled = max(tiling.extents[0] - traits.m, 0)  # rows past the end, which take TMA three times as long
    return multiplying, (m + n + 2 * filled) * ROW_TIME + LATENCY / (min(tiling.stages, DEEP_RING) - 1)


def _memory_times(tiling: Tiling, traits: Traits) -> tuple[float, float]:
    """Of L2, and of DRAM."""
    (rows, columns), (height, width) = counts(tiling, traits), tiling.covered
    depth = _depth(traits) * traits.itemsize
    is_merged = tiling.ctas == 1 and traits.aligned and rows > traits.groups
    lines = WEIGHT_COST * width * (NEIGHBOURS if is_merged else 1) + min(height, traits.m) * tiling.across**UNSAVED
    stacked = 1 if traits.grouping == "m" else traits.groups
    operands = depth * (traits.n * traits.groups * (1.04 if rows > traits.groups else 1) + traits.m * stacked)
    result = traits.m * traits.n * stacked * traits.result_itemsize
    cached = rows * columns * lines * depth * (1 if traits.aligned else STRADDLING)
    return cached / L2_RATE, (operands + result) / DRAM_RATE


def estimate(tiling: Tiling, traits: Traits) -> float:
    """The kernel's time, less what every launch takes."""
    (rows, columns), splits, area = counts(tiling, traits), tiling.splits, tiling.m * tiling.n
    clusters = places(tiling, traits.multiprocessors) * (2 if tiling.is_thin and tiling.ctas > 2 else 1)
    waves = gluon.cdiv(rows * columns, clusters)
    steps = waves * max(gluon.cdiv(_depth(traits), tiling.k * splits), tiling.pieces if tiling.defers else 1)
    load = min(rows * columns * tiling.ctas / (waves * traits.multiprocessors), 1)
    times = *(steps * x for x in _step_times(tiling, traits, load)), *_memory_times(tiling, traits)
    ending = STORE_TIME * area / splits * (1 if tiling.defers or tiling.once else 2 * waves)
    if splits > 1:
        ending += MERGE_LATENCY + MERGE_TIME * area * (1 - 1 / splits)
    starting = WAVE_TIME * waves + CTA_TIME * tiling.ctas - THIN_GAIN * tiling.is_thin
    return starting + sum(time**OVERLAP for time in times) ** (1 / OVERLAP) + ending


def _token_widths(traits: Traits) -> list[int]:
    """Those that share out the tokens evenly. Wide ones also come as multiples of 16, which divide into pieces."""
    widest = 128 if traits.precise or traits.spans else 256
    shares = [min(max(gluon.cdiv(traits.m, count), 16), widest) for count in range(1, 17)]
    if traits.spans and traits.spans[0] > 1:  # a tile must lie within one block of scales
        return sorted({gluon.next_power_of_2(share) for share in shares}, reverse=True)
    widths = {gluon.cdiv(x, step) * step for x in shares for step in (8, 16) if step == 8 or x > 128}
    return sorted(widths, reverse=True)


def _widths(traits: Traits, swapped: bool) -> list[int]:
    """Widest first. Sums in float32 beside a product in flight need registers for both."""
    if swapped:
        return _token_widths(traits)
    if traits.spans:
        return [256, 128, 64] if traits.spans[1] > 1 else [128, 64]
    is_free = traits.by_columns[1] and not traits.grouping and not traits.precise  # whole lines, at any width
    return [*range(256, 16, -16)] if is_free else [256, 192, 128, 64]


def _has_registers(m: int, n: int, traits: Traits) -> bool:
    """Tiles of over 128 rows leave little room beside the sums. The tallest only serve where 128 x 256 is too small."""
    is_plain = not (traits.grouping or traits.precise or traits.spans)
    widest = 128 if traits.loads_tiles or traits.itemsize == 1 else 192  # the scales of fp8 take registers too
    return m <= 128 or (is_plain and n <= widest and (m < 256 or n > 128))


def _tiles(traits: Traits) -> Iterator[Tiling]:
    """Of two that are equally fast, the first is taken."""
    can_swap = traits.m <= FEW_TOKENS and not traits.grouping and not traits.by_columns[0]
    swept = SWEPT_TOKENS // (2 if traits.grouping == "m" else 1)
    for swapped in (False, True) if can_swap else (False,):
        for m, n in product((128, 192, 64, 256), _widths(traits, swapped)):
            if _has_registers(m, n, traits) and (swapped or not can_swap or traits.m >= m):
                sweep = swept // (n if swapped else m)
                yield Tiling(m, n, LINE // traits.itemsize, 1, traits.precise, sweep, swapped=swapped)


def _clusters(tile: Tiling, traits: Traits) -> Iterator[Tiling]:
    """The ways to spread tiles of one shape over the chip. K is split only while the parts run at once."""
    rows, columns = counts(tile, traits)
    spare = traits.multiprocessors // (rows * columns)
    is_short = traits.n * traits.k * traits.itemsize <= MOST_STREAMED_BYTES  # else starting early gains nothing
    if traits.grouping or traits.n > WIDEST_GRID:
        yield tile
        return
    for splits in (traits.splits,) if traits.splits else (1, 2, 3, 4, 8):
        if is_short and tile.swapped and rows == 1 and tile.m <= 128 and tile.n <= (64 if splits > 1 else 48):
            yield tile._replace(splits=splits, once=True, is_thin=True)
        for down, across in MULTICASTS if traits.splits or splits <= max(spare, 1) else ():
            if down <= rows and across <= columns and down * across * splits <= MOST_CTAS:
                tiling = tile._replace(cluster=down, across=across, splits=splits)
                clusters = gluon.cdiv(rows, down) * gluon.cdiv(columns, across)
                yield tiling._replace(once=clusters <= places(tiling, traits.multiprocessors))


def _works(tiling: Tiling, traits: Traits) -> bool:
    """Masked stores take pieces of a power of two. Every split has a piece to add up, unless the tile is tiny."""
    can_store = tiling.swapped or traits.stores_by_tma or 256 % tiling.piece == 0
    is_even = tiling.splits in (1, tiling.pieces) or tiling.piece == 8
    has_small_pieces = tiling.rows * tiling.piece <= ROWS * 256  # the epilogue works on a whole one in registers
    has_few_pieces = tiling.once or tiling.pieces <= MOST_PIECES
    return tiling.stages >= 4 and can_store and is_even and has_small_pieces and has_few_pieces


def candidates(traits: Traits) -> Iterator[Tiling]:
    tilings = (fitted(tiling, traits) for tile in _tiles(traits) for tiling in _clusters(tile, traits))
    return (tiling for tiling in tilings if _works(tiling, traits))


def _int4_tiling(traits: Traits) -> Tiling:
    """Unpacking hides only behind other warpgroups, so K is split until the multiprocessors are full of them."""
    n, has_grid = min(gluon.next_power_of_2(traits.m), 128), traits.n <= WIDEST_GRID
    is_thin = n <= 32 and has_grid
    tiling = Tiling(128, n, 256 if n <= 16 else 128, swapped=True, once=is_thin, is_thin=is_thin)
    rows, columns = counts(tiling, traits)
    most = min(traits.multiprocessors * (2 if is_thin else 1) // (rows * columns), traits.k // 1024)
    splits = (has_grid and traits.splits) or max(each for each in (1, 2, 4, 8) if each <= max(most, 1))
    if (n, splits, traits.int4_group) == (16, 1, 128) and is_thin:  # DRAM likes longer runs of a row
        tiling = tiling._replace(m=64, k=512)
    return fitted(tiling._replace(splits=splits), traits)


@lru_cache(maxsize=4096)
def choose_tiling(traits: Traits) -> Tiling:
    if traits.int4_group:
        return _int4_tiling(traits)
    return min(candidates(traits), key=lambda tiling: estimate(tiling, traits))
