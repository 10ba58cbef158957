"""Software pipelining on AMD: loads go straight to LDS where a lane can move 16 bytes, and else through registers."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

from gluon.amd.lower.emitter import lds_instructions
from gluon.amd.passes import turns
from gluon.amd.passes.copies import choose_width
from gluon.amd.plans.widths import width_of
from gluon.codegen.lower.shared import place_tile
from gluon.core.errors import CompilationError
from gluon.ir import ops
from gluon.ir.backend import Backend, Options
from gluon.ir.nodes import Module, Op, Value
from gluon.ir.products import is_by_columns
from gluon.ir.tags import TAKES_TURNS
from gluon.ir.types import SharedType, TensorType
from gluon.layouts import DotOperandLayout, SharedLayout, SwizzledSharedLayout, infer
from gluon.layouts.access import BANK_BYTES, VECTOR_BYTES, ranked_accesses
from gluon.layouts.choose import shared_layout_for, tailored_layout
from gluon.passes.analysis.vectors import Facts
from gluon.passes.stages.stager import Stager, flipped_type, stage_loops


class AmdStager(Stager):
    has_predicates = False

    def spare_registers(self, loop: Op) -> int:
        return 72

    def ring_buffer(self, load: Op) -> SharedType | None:
        target: Any = self.site.target
        if self.allowance.frugal or VECTOR_BYTES not in target.copy_bytes or not self._operands(load):
            return None
        if load["other"] is not None and ops.constant_of(load["other"]) != 0:
            return None
        kind, buffers = ops.async_copy_global_to_shared, self._buffers(load, stored=False)
        copies = (
            Op(kind, *kind.flatten([load["ptr"], Value(x), load["mask"]]), {}, [], [], load.location) for x in buffers
        )
        return next((copy["dst"].type for copy in copies if self.can_copy(copy, self.facts)), None)

    def after_cleaning(self) -> None:
        for loop in self.prefetches:
            if loop not in self.rings and turns.pays(loop, self.site):
                TAKES_TURNS[loop] = True

    def can_copy(self, copy: Op, facts: Facts) -> bool:
        with suppress(CompilationError):
            width = choose_width(copy, self.site.target, width_of(copy, facts))  # type: ignore[arg-type]
            return width * copy["dst"].type.dtype.itemsize == VECTOR_BYTES
        return False

    def _operands(self, load: Op) -> list[tuple[TensorType, bool]]:
        """The layouts in which products want the tile, and for each whether it is that of the transpose."""
        conversions = ((op, flipped) for op, flipped in self.ends_of(load.result) if op.kind is ops.convert_layout)
        found = [(op.result.type, flipped) for op, flipped in conversions]
        return [(type, flipped) for type, flipped in found if isinstance(type.layout, DotOperandLayout)]

    def register_buffer(self, load: Op) -> SharedType | None:
        return next(iter(self._buffers(load, stored=True)), None)

    def _buffers(self, load: Op, stored: bool) -> list[SharedType]:
        """For an operand, by the time that its reads take, and its stores if the threads make those."""
        tile, operands = load.result.type, self._operands(load)
        if not operands or not self.usual_buffer(tile) or tile.rank != 2:
            return []
        target, size, by_columns = self.site.target, tile.dtype.itemsize, is_by_columns(tile)
        shape, (wanted, flipped) = tile.shape[::-1] if by_columns else tile.shape, operands[0]
        users = [
            infer.permuted(type.layout, type.shape, (1, 0)) if is_flipped != by_columns else type.layout
            for type, is_flipped in ((tile, False), (wanted, flipped))
        ]
        layouts = [shared_layout_for(shape, tile.dtype, target), *_swizzles(shape[1], size, target.banks)]
        layouts += [tailored_layout(users, shape, size, target.banks)] * stored  # which may transpose in the threads
        lds = lds_instructions(target, size)
        sides = [*[(users[0], lds.stores)] * stored, (users[1], lds.loads)]

        def cost(buffer: SharedType) -> int:
            places = ((place_tile(TensorType(tile.dtype, shape, user), buffer)[0], ways) for user, ways in sides)
            return sum(ranked_accesses(place, ways, target.banks)[0].cost for place, ways in places)

        buffers = sorted((SharedType(tile.dtype, shape, layout, shape) for layout in layouts), key=cost)
        return [flipped_type(buffer, by_columns) for buffer in buffers]


def _swizzles(columns: int, size: int, banks: int) -> list[SharedLayout]:
    """Coarser than the usual one, for the reads that transpose: a wave takes 32 or 64 bytes from each of a few rows."""
    line = banks * BANK_BYTES // size
    vectors = (run // size for run in (32, 64) if 2 * run <= columns * size)
    return [SwizzledSharedLayout(vec, max(line // columns, 1), min(columns, line) // vec, [1, 0]) for vec in vectors]


def stage_loads(module: Module, backend: Backend, options: Options) -> None:
    stage_loops(module, backend, options, AmdStager)
