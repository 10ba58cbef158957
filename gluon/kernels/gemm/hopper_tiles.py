"""How a product is tiled on Hopper, and what of a tiling fits a multiprocessor."""

from __future__ import annotations

import math
from typing import NamedTuple

import gluon
from gluon.kernels.gemm.problem import Problem

ROWS = 64  # of one wgmma
SHARED_BYTES = 228 << 10  # of a multiprocessor
RESERVED_BYTES = 1536  # of each CTA: the driver's kibibyte, and room for mbarriers
LINE, SECTOR = 128, 32  # bytes in L2
MOST_STREAMED_BYTES = 160 << 20


class Tiling(NamedTuple):
    """A CTA sums `m` rows by `n` columns, `k` at a step. Rows of A are called tokens, and B is called the weights."""

    m: int
    n: int
    k: int
    cluster: int = 1  # CTAs with neighbouring tiles along M, which share the weights by multicast
    precise: bool = False
    sweep: int = 16  # the tiles along M that walk along N together
    splits: int = 1  # CTAs that share one tile, each with a part of K
    swapped: bool = False  # whether the kernel computes the transpose, so that `n` counts tokens
    across: int = 1  # CTAs with neighbouring tiles along N, which share the tokens by multicast
    once: bool = False  # whether a CTA takes one tile, and needs no buffers for the result
    is_thin: bool = False  # whether it also takes half a multiprocessor, so that the next CTA can start beside it
    # The rest follows from the problem; see `fitted`.
    by_columns: tuple[bool, bool] = (False, False)  # of the kernel's two operands
    int4_group: int = 0
    spans: tuple[int, ...] = ()  # the rows, and the columns, that share a block scale
    grains: tuple[int, int] = (0, 0)  # the last tile along M and N is pulled back to a multiple of these, unless 0
    piece: int = 64  # columns of the tile that go out in one store
    stages: int = 0
    staging_ring: int = 0  # with `once`, the operand through whose slots the result leaves
    defers: bool = False  # whether the registers hold a finished tile beside the next one
    streams: bool = False  # whether L2 is told to drop the weights first

    @property
    def rows(self) -> int:
        """Of a warpgroup. Four would leave each too few registers."""
        return 2 * ROWS if self.m == 4 * ROWS else ROWS

    @property
    def warpgroups(self) -> int:
        return self.m // self.rows

    @property
    def pieces(self) -> int:
        return self.n // self.piece

    @property
    def buffers(self) -> int:
        """For the pieces on their way out."""
        return 1 if self.splits > 1 else self.pieces if self.once else 2

    @property
    def factors(self) -> tuple[int, ...]:
        """How many block scales a step loads for the rows, and for the columns."""
        return (*(gluon.next_power_of_2(gluon.cdiv(x, span)) for x, span in zip((self.m, self.n), self.spans)),)

    @property
    def extents(self) -> tuple[int, int]:
        """Of a tile, along M and N of the result."""
        return (self.n, self.m) if self.swapped else (self.m, self.n)

    @property
    def covered(self) -> tuple[int, int]:
        """The same of a cluster's tiles."""
        return self.extents[0] * self.cluster, self.extents[1] * self.across

    @property
    def sharers(self) -> int:
        return self.cluster * self.across

    @property
    def ctas(self) -> int:
        return self.sharers * self.splits

    @property
    def mergers(self) -> int:
        """The CTAs that must have drained their rings before a tile may pass through one."""
        return self.ctas if self.splits > 1 else 1

    @property
    def registers(self) -> tuple[int, ...]:
        """Of each partition but the first."""
        consumer, producer = (104, 24) if self.is_thin else (232, 40) if self.warpgroups <= 2 else (160, 32)
        return *[consumer] * (self.warpgroups - 1), producer

    @property
    def blocks(self) -> tuple[tuple[int, int], ...]:
        """Of the two operands and of a piece of the result, as they are stored."""
        shapes = (self.m, self.k // 8 if self.int4_group else self.k), (self.k, self.n), (self.rows, self.piece)
        return (*(shape[:: -1 if flips else 1] for shape, flips in zip(shapes, (*self.by_columns, self.swapped))),)


class Traits(NamedTuple):
    """All that the choice of a tiling depends on."""

    m: int  # rounded up to its class
    n: int
    k: int
    itemsize: int
    result_itemsize: int
    by_columns: tuple[bool, bool]
    aligned: bool  # whether the rows of both operands start on cache lines
    stores_by_tma: bool  # whether every piece of the result can
    precise: bool
    spans: tuple[int, ...]  # of the block scales
    int4_group: int
    loads_tiles: bool  # whether the epilogue may, as for a residual
    grouping: str
    groups: int
    splits: int | None
    multiprocessors: int

    @staticmethod
    def of(problem: Problem, device: gluon.Device) -> Traits:
        a, b, (_, n, k) = problem.a, problem.b, problem.sizes
        aligned = (a.stored.strides[-2] | b.stored.strides[-2]) * a.itemsize % LINE == 0
        stores_by_tma = problem.c.is_writable_by_tma and problem.grouping != "m"
        spans = (*(scale.span.value for scale in problem.block_scales or ()),)
        operands = a.itemsize, problem.c.itemsize, (a.by_columns, b.by_columns), aligned, stores_by_tma
        loads_tiles = bool(problem.epilogue and problem.epilogue.args)
        kind = problem.precise, spans, problem.int4_group, loads_tiles, problem.grouping, problem.groups
        return Traits(problem.rounded_m, n, k, *operands, *kind, problem.splits, device.multiprocessors)


def places(tiling: Tiling, multiprocessors: int) -> int:
    """How many clusters run at once. Each lies within a GPC, so large ones leave some multiprocessors out."""
    share = 1 if tiling.ctas <= 2 else {3: 0.89, 5: 0.84, 6: 0.78}.get(tiling.ctas, 0.91)
    return max(int(multiprocessors * share) // tiling.ctas, 1)


def _piece(tiling: Tiling, traits: Traits) -> int:
    """A store that ends within a sector makes L2 read the rest, so the rows of a piece are whole sectors."""
    grain, widest = 8 if tiling.swapped else SECTOR // traits.result_itemsize, LINE // traits.result_itemsize
    if tiling.splits > 1:
        return tiling.n // math.gcd(tiling.n // grain, tiling.splits)
    piece = next(width for width in range(widest, 0, -grain) if tiling.n % width == 0)
    return tiling.n if tiling.once and piece < widest // 2 else piece


def _grains(tiling: Tiling, traits: Traits) -> tuple[int, int]:
    """TMA starts at multiples of 16 bytes along a contiguous axis. A tile must stay within a block of scales."""
    (height, width), spans = tiling.extents, traits.spans or (1, 1)
    # Every M of the class is then more than one tile.
    along_m = not traits.grouping and spans[0] == 1 and traits.m >= height + 16
    along_n = not traits.grouping and spans[1] == 1 and traits.n > width and traits.n % tiling.covered[1] > 0
    return along_m * (16 if traits.by_columns[0] else 1), along_n * 16


def _with_ring(tiling: Tiling, traits: Traits) -> Tiling:
    """With as many stages as fit, or none if the drained ring is too small for a tile on its way out."""
    m, n, k = tiling[:3]
    staging, inbox = (m * tiling.piece * x for x in (traits.result_itemsize * tiling.buffers, 4 * (tiling.splits - 1)))
    slots = m * (k // 2 if traits.int4_group else k * traits.itemsize), n * k * traits.itemsize
    tables = 4 * m * k // traits.int4_group if traits.int4_group else 4 * sum(tiling.factors)
    room = SHARED_BYTES // (2 if tiling.is_thin else 1) - RESERVED_BYTES - (0 if tiling.once else staging)
    stages = min(room // (sum(slots) + tables), 16 if tiling.once else 8)
    ring = int((slots[1] > slots[0]) == (staging > inbox))  # the larger need gets the larger slots
    fits = not tiling.once or (staging <= stages * slots[ring] and inbox <= stages * slots[1 - ring])
    return tiling._replace(stages=stages if fits else 0, staging_ring=ring)


def fitted(tiling: Tiling, traits: Traits) -> Tiling:
    """With all that follows from the problem."""
    (a, b), tiling = traits.by_columns, tiling._replace(once=tiling.once or tiling.splits > 1)
    is_crowded = tiling.m > 2 * ROWS or ((tiling.precise or traits.loads_tiles) and tiling.n > 128)
    is_plain = not traits.spans and not traits.int4_group and traits.result_itemsize == 2
    # Weights that pass by once need not push other data out of L2. A long stream runs 3% slower with the hint.
    weight_bytes = traits.n * traits.k * traits.itemsize // (4 if traits.int4_group else 1)
    tiling = tiling._replace(
        by_columns=(not b, not a) if tiling.swapped else (a, b),
        int4_group=traits.int4_group,
        spans=traits.spans[:: -1 if tiling.swapped else 1],
        grains=_grains(tiling, traits),
        piece=_piece(tiling, traits),
        defers=is_plain and not is_crowded and not tiling.once,
        streams=tiling.once and weight_bytes <= MOST_STREAMED_BYTES,
    )
    return _with_ring(tiling, traits)
