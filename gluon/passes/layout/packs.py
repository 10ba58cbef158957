"""Gives packed inline assembly neighbouring elements.

Assembly with `pack=4` gets four elements of a thread in one register. Kernels that unpack quantized weights mix their
bits, and count on them being the four that lay side by side in memory, as they are under Triton.
"""

from __future__ import annotations

from collections.abc import Container, Mapping

from gluon.ir import ops
from gluon.ir.backend import Site
from gluon.ir.declare import Trait
from gluon.ir.nodes import Function, Op, Value
from gluon.ir.queries import walk_sites
from gluon.ir.rewrite import Rewriter, make
from gluon.ir.types import TensorType
from gluon.layouts import gf2
from gluon.layouts.base import DistributedLayout
from gluon.layouts.choose import coalesced_layout
from gluon.passes.analysis.axis import Axes, AxisInfo


def regroup(function: Function, site: Site, chosen: Container[Value]) -> None:
    """Converts around each such operation whose layout was `chosen`, unless its packs are neighbours already."""
    sites = {
        op: at
        for op, at in walk_sites(function.body, site)
        if op.kind is ops.inline_asm and op.attrs["pack"] > 1 and op.operands and op.results[0] in chosen
    }
    if not sites:
        return
    axes, rewriter = Axes(function).run(function), Rewriter()
    layouts = {op: _packing_layout(op, at, axes) for op, at in sites.items()}
    for op in rewriter.walk(function.body):
        if layout := layouts.get(op):
            inputs = [_converted(value, layout, op) for value in op.operands]
            types = [TensorType(value.type.dtype, value.type.shape, layout) for value in op.results]
            packed = Op(op.kind, [each.result for each in inputs], op.segments, op.attrs, types, [], op.location)
            outputs = [_converted(new, old.type.layout, op) for new, old in zip(packed.results, op.results)]
            rewriter.insert(*inputs, packed, *outputs)
            rewriter.replace(op, [each.result for each in outputs])


def _converted(value: Value, layout: DistributedLayout, user: Op) -> Op:
    return make(ops.convert_layout, [value], TensorType(value.type.dtype, value.type.shape, layout), user.location)


def _packing_layout(op: Op, site: Site, axes: Mapping[Value, AxisInfo]) -> DistributedLayout | None:
    type, pack = op.operands[0].type, op.attrs["pack"]
    first = _dimension_in_memory(op.operands[0], axes)
    order = sorted(reversed(range(type.rank)), key=lambda dim: dim != first)
    layout = coalesced_layout(type.shape, order, pack, site.target, site.num_warps)
    wanted = layout.linear(type.shape)["register"][: gf2.log2(pack)]
    return None if type.linear["register"][: len(wanted)] == wanted else layout


def _dimension_in_memory(value: Value, axes: Mapping[Value, AxisInfo]) -> int:
    """The one along which the tile was contiguous when it was loaded, or else the last."""
    dims = list(range(value.type.rank))  # of `value`, for each of the tile that the search has reached
    while (op := value.op) is not None and op.operands and isinstance(op.operands[0].type, TensorType):
        if op.kind is ops.load:
            contiguity = axes[op.operands[0]].contiguity
            return dims[max(reversed(range(len(dims))), key=contiguity.__getitem__)]
        if op.kind is ops.trans:
            dims = [dims[op.attrs["order"].index(dim)] for dim in range(len(dims))]
        elif op.kind is not ops.convert_layout and not op.kind.traits & Trait.SAME_RESULTS:
            break
        value = op.operands[0]
    return dims[-1]
