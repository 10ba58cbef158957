"""What accesses and conversions cost a warp, in one unit: a sector of memory that it moves."""

from __future__ import annotations

from collections.abc import Mapping
from math import prod

from gluon.ir import ops
from gluon.ir.backend import Site
from gluon.ir.declare import Trait
from gluon.ir.nodes import Op, Value
from gluon.ir.products import Product
from gluon.ir.types import TensorType
from gluon.layouts import BlockedLayout, arguments, gf2
from gluon.layouts.access import VECTOR_BYTES
from gluon.layouts.base import DistributedLayout
from gluon.layouts.choose import coalesced_layout
from gluon.layouts.cost import conversion_cost
from gluon.layouts.linear import dim_shift
from gluon.layouts.ragged import is_ragged
from gluon.passes.analysis.axis import AxisInfo, aligned_run
from gluon.passes.analysis.vectors import MOST_ELEMENTS_TRIED, equal_bits, flips_once

SECTOR_BYTES, LINE_BYTES = 32, 128
REQUEST = 2  # a store's, for each line that it touches
INSTRUCTION = 4  # an access to any memory, or a shuffle
LEAST_COPY = 4  # bytes, that an asynchronous copy moves for a thread
_FEW_REGISTERS = 4
ROUND = 32  # the two barriers of a round through shared memory


def is_access(op: Op) -> bool:
    """Whether `op` reaches global memory through a tile of pointers."""
    traits = op.kind.traits
    if not (traits & (Trait.READS_GLOBAL | Trait.WRITES_GLOBAL) and traits & Trait.SAME_RESULTS and op.operands):
        return False
    return isinstance(type := op.operands[0].type, TensorType) and type.dtype.is_ptr()


def plain_layout(type: TensorType, site: Site) -> DistributedLayout:
    """For a tile of which nothing asks more."""
    vector = VECTOR_BYTES // max(type.dtype.itemsize, 2)
    return coalesced_layout(type.shape, arguments.row_major(type.rank), vector, site.target, site.num_warps)


def is_scattered_few(pointers: AxisInfo, layout: DistributedLayout, registers: int) -> bool:
    """Whether a staged load, such as that of a product's scales, should go straight to the registers that use it."""
    return max(pointers.contiguity) == 1 and registers <= _FEW_REGISTERS and not isinstance(layout, BlockedLayout)


class Access:
    """A load, a store or an atomic, and the layout that coalesces it."""

    def __init__(self, op: Op, site: Site, axes: Mapping[Value, AxisInfo]) -> None:
        pointers = op.operands[0]
        self.site, self.shape, self.info = site, pointers.type.shape, axes[pointers]
        self.dtype, self.kind = pointers.type.dtype.element_ty, op.kind
        self.same = equal_bits(self.shape, axes[op.result]) if op.kind is ops.load else 0
        order = sorted(reversed(range(len(self.shape))), key=lambda dim: -self.info.contiguity[dim])
        self.order, self.dim = order, order[0]
        most = VECTOR_BYTES // self.dtype.itemsize
        self.sure = aligned = min(aligned_run(pointers.type, self.info, self.dim), most)
        self.hoped = min(self.info.contiguity[self.dim], most)
        if "mask" in op.kind.position and op["mask"] is not None:
            self.sure = min(self.sure, axes[op["mask"]].constancy[self.dim])
            self.hoped = min(self.hoped, flips_once(op["mask"], self.dim, axes, False))
        self.vector = self.sure
        self.coalesced = self._coalesced()
        if aligned >= self.hoped and op.kind in (ops.load, ops.store):
            self._try_vectors()  # only the one at the mask's edge is not whole

    def _coalesced(self) -> DistributedLayout:
        return coalesced_layout(self.shape, self.order, self.vector, self.site.target, self.site.num_warps)

    def _try_vectors(self) -> None:
        """Lays the tile out for vectors that the lowering tests at run time."""
        share = prod(self.shape) // (self.site.num_warps * self.site.target.warp_size)
        if (
            "nvidia" in self.site.target.features
            and 4 * self.sure <= min(self.hoped, share)
            and share <= MOST_ELEMENTS_TRIED
        ):
            self.vector = self.hoped
            self.coalesced = self._coalesced()

    @property
    def urgency(self) -> tuple[int, int]:
        return prod(self.shape), self.vector

    def _run(self, dim: int, length: int) -> int:
        """The bits of a flat index that count through a run along `dim`."""
        return length - 1 << dim_shift(self.shape, dim)

    def _distinct(self, layout: DistributedLayout) -> list[int]:
        """The bases of the registers that a thread accesses."""
        return gf2.independent(base & ~self.same for base in layout.linear(self.shape)["register"])

    def cost(self, layout: DistributedLayout) -> int:
        linear, width = layout.linear(self.shape), 1
        registers = self._distinct(layout)
        for base in registers:
            if width == self.vector or base != width << dim_shift(self.shape, self.dim):
                break
            width *= 2
        run = self.info.contiguity[self.dim]
        if run == 1 and self.kind is not ops.load:  # the neighbours in a scatter often lie close together too
            run = self.shape[self.dim] & -self.shape[self.dim]
        near = self._run(self.dim, min(run, SECTOR_BYTES // self.dtype.itemsize))
        near |= equal_bits(self.shape, self.info)
        sectors = 1 << len(gf2.Basis(base & ~near for base in linear["lane"]))
        moved = width * self.dtype.itemsize << len(gf2.Basis(linear["lane"]))
        if self.kind is not ops.load and moved < sectors * SECTOR_BYTES:  # L2 updates a whole sector for each part
            sectors *= 2
        if self.kind is ops.store:  # no cache near the warp joins the parts of a line, so each is a request to L2
            near |= self._run(self.dim, min(run, LINE_BYTES // self.dtype.itemsize))
            sectors += REQUEST << len(gf2.Basis(base & ~near for base in linear["lane"]))
        return (1 << len(registers)) // width * (INSTRUCTION + sectors)

    @property
    def can_be_staged(self) -> bool:
        """Whether a load that starts ahead goes through shared memory. On AMD only a matrix does."""
        if "nvidia" not in self.site.target.features:
            return len(self.shape) == 2 and min(self.shape) > 1
        return self.sure * self.dtype.itemsize >= LEAST_COPY and not is_ragged(self.shape)

    def feed(self, product: Product, k_dim: int) -> None:
        """For the load of a matrix operand."""
        if k_dim != self.dim and isinstance(self.coalesced, BlockedLayout) and not is_ragged(self.shape):
            self.coalesced = product.transposing_layout(TensorType(self.dtype, self.shape, self.coalesced), k_dim)

    def _for_copies(self) -> DistributedLayout:
        """A small tile leaves threads idle, rather than give them less than a copy moves."""
        layout, least = self.coalesced, LEAST_COPY // self.dtype.itemsize
        if self.vector != self.sure:  # a copy is never tested
            layout = coalesced_layout(self.shape, self.order, self.sure, self.site.target, self.site.num_warps)
        if not isinstance(layout, BlockedLayout) or not layout.size_per_thread[self.dim] < least <= self.sure:
            return layout
        shape = list(self.shape)
        shape[self.order[-1]] *= least * self.site.num_warps * self.site.target.warp_size
        return coalesced_layout(shape, self.order, least, self.site.target, self.site.num_warps)

    def best(self, layout: DistributedLayout | None, is_staged: bool) -> DistributedLayout:
        """For data that is otherwise held in `layout`: that, unless coalescing repays a conversion."""
        if is_staged and self.can_be_staged:  # reading it from its buffer is the conversion
            stays = layout is not None and is_scattered_few(self.info, layout, 1 << len(self._distinct(layout)))
            return layout if layout and stays else self._for_copies()
        if layout is None:
            return self.coalesced
        saving = self.cost(layout) - self.cost(self.coalesced)
        if saving <= 0:
            return layout
        moves = conversion_cost(self.coalesced, layout, self.shape, self.dtype, self.site.target)
        price = (moves.shuffles + moves.stores + moves.loads) * INSTRUCTION + moves.rounds * ROUND
        return self.coalesced if saving > price else layout
