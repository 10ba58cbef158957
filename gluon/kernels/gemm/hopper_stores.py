"""How the sums of Hopper's matmul reach the result: through other CTAs if K is split, the epilogue and a buffer."""

from __future__ import annotations

from typing import Any, NamedTuple

import gluon
import gluon.language as gl
from gluon.kernels.gemm.epilogues import apply_at, coordinates
from gluon.kernels.gemm.hopper_loads import corner
from gluon.kernels.gemm.hopper_sums import accumulator_layout
from gluon.kernels.gemm.problem import Strided, shared_layout
from gluon.kernels.gemm.schedules import addresses
from gluon.language.nvidia.hopper import async_store, cluster, fence_async_shared, grid_dependency_wait, mbarrier, tma


class Result(NamedTuple):
    """Pieces go out by TMA where they can, and through pointers where they cannot."""

    # The whole result's descriptor comes first. Where the last tiles are pulled back, there is a second row or column
    # of descriptors, which end where those tiles start.
    descriptors: tuple[tuple[Any, ...], ...] | None
    strided: Strided | None


@gluon.jit
def first_or_last(choices, is_first):
    return choices[0] if len(choices) == 1 or is_first else choices[-1]


@gluon.aggregate
class Outlet:
    """One warpgroup's way from its sums to the result. Corners are given as the kernel sees them, perhaps swapped."""

    c: tuple
    epilogue: tuple
    staging: gl.shared_memory_descriptor
    sizes: tuple
    tiling: gl.constexpr
    TOP: gl.constexpr

    @staticmethod
    @gluon.jit
    def open(ring, share, c, epilogue, TOP: gl.constexpr):
        T: gl.constexpr = share.tiling
        dtype = c.strided.base.dtype.element_ty if c.descriptors is None else c.descriptors[0][0].dtype
        layout = shared_layout(T.blocks[2], dtype)
        if T.once:  # the ring is drained by then
            staging = ring.buffers[T.staging_ring].reinterpret(dtype, [T.warpgroups * T.buffers, *T.blocks[2]], layout)
            staging = staging.slice(TOP // T.rows * T.buffers, T.buffers)
        else:
            staging = gl.allocate_shared_memory(dtype, [T.buffers, *T.blocks[2]], layout)
        grid_dependency_wait()  # the kernel before may still use the result, or write what the epilogue reads
        return Outlet(c, epilogue, staging, share.schedule.sizes, T, TOP)

    @gluon.jit
    def finished(self, total, work, left=0):
        row, column = work.row + self.TOP, work.column + left
        if self.tiling.swapped:
            result = apply_at(self.epilogue, total.permute([1, 0]), column, row).permute([1, 0])
            result = gl.convert_layout(result, total.type.layout)
        else:
            result = apply_at(self.epilogue, total, row, column, work.group)
        return result.to(self.staging.dtype)

    @gluon.jit
    def piece_of(self, tile, PART: gl.constexpr):
        return tile.slice(PART * self.tiling.piece, self.tiling.piece, dim=1)

    @gluon.jit
    def store(self, piece, work, PART: gl.constexpr, left=0):
        """Sends one finished piece on its way."""
        T: gl.constexpr = self.tiling
        row, column = work.row + self.TOP, work.column + left + PART * T.piece
        buffer = self.staging.index(PART % T.buffers)
        view = buffer.permute([1, 0]) if T.swapped else buffer
        if self.c.descriptors is not None and (self.c.strided is None or row + T.rows <= work.row_end):
            if not T.once:
                tma.store_wait(0 if PART == 0 and T.pieces % 2 else 1)
            view.store(piece)
            fence_async_shared()
            descriptor = self._descriptor(work)
            tma.async_store(descriptor, corner(descriptor, work.group, row, column, T.swapped), buffer)
        elif self.c.strided is not None:
            tma.store_wait(0)
            view.store(piece)
            self._store_masked(view, work, row, column)

    @gluon.jit
    def store_all(self, total, work):
        for part in gl.static_range(self.tiling.pieces):
            self.store(self.finished(self.piece_of(total, part), work, part * self.tiling.piece), work, part)

    @gluon.jit
    def _descriptor(self, work):
        m_end, n_end = (work.column_end, work.row_end) if self.tiling.swapped else (work.row_end, work.column_end)
        return first_or_last(
            [first_or_last(x, n_end == self.sizes[1]) for x in self.c.descriptors], m_end == self.sizes[0]
        )

    @gluon.jit
    def _store_masked(self, view, work, row, column):
        """A few rows at a time, since the next tile's accumulator may hold most of the registers."""
        T: gl.constexpr = self.tiling
        HEIGHT: gl.constexpr = 64 if T.swapped else 16
        layout = gl.BlockedLayout([1, 1], [32, 1], [1, 4], [0, 1])
        if not T.swapped:
            layout = gl.blocked_layout_for([HEIGHT, view.shape[1]], view.dtype)
        for top in gl.static_range(0, T.rows, HEIGHT):
            rows, columns = coordinates(row + top, column, [HEIGHT, view.shape[1]], layout)
            inside = (rows < work.row_end) & (columns < work.column_end)
            gl.store(addresses(self.c.strided, work.group, rows, columns), view.slice(top, HEIGHT).load(layout), inside)


@gluon.jit
def open_barrier(COUNT: gl.constexpr):
    barrier = mbarrier.allocate_mbarrier()
    mbarrier.init(barrier, COUNT)
    return barrier


@gluon.aggregate
class Inbox:
    """Where one warpgroup gets a piece of its rows from each other CTA with a part of K, in the drained ring."""

    pieces: gl.shared_memory_descriptor
    landed: gl.shared_memory_descriptor

    @staticmethod
    @gluon.jit
    def open(ring, T: gl.constexpr, TOP: gl.constexpr):
        OTHERS: gl.constexpr = T.splits - 1
        layout = gl.shared_layout_for([T.rows, T.piece], gl.float32, accessed_by=[accumulator_layout(T)])
        room = ring.buffers[1 - T.staging_ring].reinterpret(
            gl.float32, [T.warpgroups * OTHERS, T.rows, T.piece], layout
        )
        inbox = Inbox(room.slice(TOP // T.rows * OTHERS, OTHERS), open_barrier(1))
        mbarrier.expect(inbox.landed, inbox.pieces.nbytes)
        return inbox

    @gluon.jit
    def place(self, sender, owner):
        return self.pieces.index(sender - (sender > owner).to(gl.int32))

    @gluon.jit
    def merge(self, outlet, total, work, split):
        """Split i adds up piece i and stores it. All add in one order, so a sum does not depend on its place."""
        T: gl.constexpr = outlet.tiling
        own = outlet.piece_of(total, 0)
        for part in gl.static_range(T.pieces):
            if part == split:
                own = outlet.piece_of(total, part)
            else:
                owner = cluster.rank() + (part - split) * T.sharers
                async_store(self.place(split, part), outlet.piece_of(total, part), self.landed, cta=owner)
        if split < T.pieces:
            mbarrier.wait(self.landed, 0)
            piece = gl.zeros_like(own)
            for sender in gl.static_range(T.splits):
                piece += own if sender == split else self.place(sender, split).load(own.type.layout)
            outlet.store(outlet.finished(piece, work, split * T.piece), work, 0, split * T.piece)
