"""Global loads, stores and atomics, as wide as axis analysis allows."""

from __future__ import annotations

from collections.abc import Callable
from functools import reduce

from gluon.codegen.emitter import Emitter
from gluon.codegen.registry import lowers
from gluon.codegen.values import TRUE, Tile, const, llvm_type
from gluon.ir import ops
from gluon.ir.backend import Site
from gluon.ir.nodes import Op, Value
from gluon.ir.tags import UNUSED
from gluon.ir.types import TensorType, Type, element
from gluon.layouts import gf2
from gluon.layouts.access import VECTOR_BYTES
from gluon.passes.analysis.vectors import MOST_ELEMENTS_TRIED, equal_bits


def access_width(e: Emitter, pointer: Value, mask: Value | None, most: int) -> int:
    """The elements that one instruction moves."""
    if not isinstance(pointer.type, TensorType):
        return 1
    count = len(e.part_types(pointer.type))
    return min(e.plan.vector_width(pointer, mask), max(most, 1), count & -count)


def _whole_vectors(e: Emitter, op: Op, pointers: Tile, masks: Tile, width: int, itemsize: int) -> Tile:
    """Conditions under which each vector has one value of the mask, and is aligned and in one piece."""
    starts = range(0, len(pointers), width)
    others = (
        [width - 1] if not op["mask"] or e.plan.monotonic_width(op["ptr"], op["mask"]) >= width else range(1, width)
    )
    checks = [e.compare("eq", masks[i], masks[i + j]) for i in starts for j in others if masks[i] is not masks[i + j]]
    if e.plan.vector_width(op["ptr"]) < width:
        addresses = [e.bitcast(pointers[i], "i64") for i in starts]
        wrong = e.and_(reduce(e.or_, (e.resize(address, "i32") for address in addresses)), width * itemsize - 1)
        # Where a 32-bit offset wraps inside a vector, its ends lie 2**32 elements apart.
        for first, last in zip(pointers[::width], pointers[width - 1 :: width]):
            if first.base is not last.base:
                apart = e.xor(e.bitcast(first, "i64"), e.bitcast(last, "i64"))
                wrong = e.or_(wrong, e.resize(e.lshr(apart, 32), "i32"))
        checks.append(e.compare("eq", wrong, 0))
    return checks


def _in_vectors(e: Emitter, op: Op, pointers: Tile, masks: Tile, access: Callable[[int], Tile]) -> Tile:
    """Runs `access` with the width of a vector.

    A length or a stride that is no multiple of 16 proves nothing about alignment, though most vectors may be whole.
    Then each thread looks, and takes the narrow way only if one of its own is not.
    """
    itemsize, count = element(op["ptr"].type).element_ty.itemsize, len(pointers)  # type: ignore[attr-defined]
    sure = hoped = access_width(e, op["ptr"], op["mask"], VECTOR_BYTES // itemsize)
    if e.tries_vectors and count <= MOST_ELEMENTS_TRIED and not op.attrs.get("volatile"):
        hoped = min(e.plan.hoped_width(op["ptr"], op["mask"]), VECTOR_BYTES // itemsize, count & -count)
    # The branch keeps a load from overlapping the next one, which pairs of elements do not make up for.
    worth_it = hoped >= sure * (4 if op.kind is ops.load else 2)
    widths = {"bits": 8 * sure * itemsize} | ({"hoped_bits": 8 * hoped * itemsize} if worth_it else {})
    e.unit.note("accesses", op, op=op.kind.called, count=count // sure, **widths)
    if not worth_it:
        return access(sure)
    checks = _whole_vectors(e, op, pointers, masks, hoped, itemsize)

    def narrow() -> Tile:
        words, word = access(sure), min(8 * hoped * itemsize, 32)
        return words and e.pack(words, word)

    # Both ways of a load write the same registers, so a warp that took both would wait for memory twice.
    whole = e.in_all_lanes(e.all_of(*checks)) if op.kind is ops.load else e.all_of(*checks)
    return e.choose(whole, lambda: access(hoped), narrow)


@lowers(ops.addptr)
def _add_pointer(e: Emitter, op: Op, pointers: Tile, offsets: Tile) -> Tile:
    itemsize = element(op.result.type).element_ty.itemsize  # type: ignore[attr-defined]
    offsets = [e.resize(offset, "i32") if offset.type == "i1" else offset for offset in offsets]
    return [e.advance(pointer, offset, itemsize) for pointer, offset in zip(pointers, offsets)]


@lowers(ops.load)
def _load(e: Emitter, op: Op, pointers: Tile, masks: Tile | None, others: Tile | None) -> Tile:
    dtype, masks = element(op.result.type), masks or [TRUE] * len(pointers)
    others = others or [const(f"i{8 * dtype.itemsize}", 0)] * len(pointers)
    places, type = [0], op.result.type
    if isinstance(type, TensorType):  # equal for the registers whose addresses and masks are known to be equal
        same = equal_bits(type.shape, e.plan.axis[op.result])
        places = [index & ~same for index in type.layout.registers(type.shape)]

    def load(width: int) -> Tile:
        words, loaded = [], {}
        for i in range(0, len(pointers), width):
            if places[i] not in loaded:
                loaded[places[i]] = e.load_global(op, pointers[i], masks[i], e.pack(others[i : i + width]))
            words += loaded[places[i]]
        return words

    return e.unpack(_in_vectors(e, op, pointers, masks, load), llvm_type(dtype))


@lowers(ops.store)
def _store(e: Emitter, op: Op, pointers: Tile, values: Tile, masks: Tile | None) -> None:
    owner, masks = e.owns(op["ptr"].type), masks or [TRUE] * len(pointers)

    def store(width: int) -> Tile:
        for i in range(0, len(pointers), width):
            e.store_global(op, pointers[i], e.all_of(owner, masks[i]), e.pack(values[i : i + width]))
        return []

    _in_vectors(e, op, pointers, masks, store)


def _is_wanted(op: Op) -> bool:
    return not UNUSED.get(op)


def _distinct_bases(type: Type) -> list[int]:
    """Those of the elements in one CTA."""
    if not isinstance(type, TensorType):
        return []
    return gf2.independent(base for name in ("register", "lane", "warp") for base in type.linear[name])


def atomic_scratch(op: Op, site: Site, machine: type[Emitter]) -> int:
    """The one thread that applies an atomic passes the old value on to those that hold copies."""
    type = op.result.type
    distinct = _distinct_bases(type)
    if isinstance(type, TensorType):
        layout = type.linear
        threads = layout["lane"] + layout["warp"] + layout["block"]
        if len(gf2.independent(threads, of=layout["register"])) == len(threads):
            return 0
    return element(type).itemsize << len(distinct) if _is_wanted(op) else 0


def _atomic(e: Emitter, op: Op, pointers: Tile, operands: list[Tile], masks: Tile | None) -> Tile:
    type = op.result.type
    if not isinstance(type, TensorType) and op.attrs["sem"] in ("release", "acq_rel") and e.function.public:
        # One thread releases what the whole partition wrote, in every CTA of the program.
        (e.program_barrier if e.unit.module.num_ctas > 1 else e.barrier)()
    width = access_width(e, op["ptr"], op["mask"] if masks else None, e.atomic_width(op))
    owner, old = e.owns(type), []
    with e.ordering(op, len(pointers) // width) as single:
        for i in range(0, len(pointers), width):
            mask = e.all_of(owner, masks[i] if masks else None)
            old += e.atomic(single, pointers[i], mask, [tile[i : i + width] for tile in operands], _is_wanted(op))
    return share_results(e, op, old) if op in e.plan.shared.of else old


def share_results(e: Emitter, op: Op, old: Tile, across_ctas: bool = True) -> Tile:
    """Hands the owners' values to the threads that hold copies; those of other CTAs too if `across_ctas`."""
    type, itemsize = op.result.type, element(op.result.type).itemsize
    local = _distinct_bases(type)
    layout = type.linear if isinstance(type, TensorType) else None
    ctas = layout["block"] if layout else [0] * gf2.log2(e.unit.module.num_ctas)
    ctas = ctas if across_ctas else []
    basis = gf2.Basis([*local, *ctas])

    def places(indices: tuple[int, ...] | list[int]) -> list[int]:
        return [basis.solve(index) or 0 for index in indices]

    lanes, warps = (places(layout[name] if layout else []) for name in ("lane", "warp"))
    first = e.spread(lanes, warps, places(ctas))
    slot, owning_cta, start = e.and_(first, (1 << len(local)) - 1), e.lshr(first, len(local)), e.scratch(op)
    registers = places(type.layout.registers(type.shape) if layout else [0])
    offsets = [e.add(start, e.mul(e.xor(slot, register), itemsize)) for register in registers]
    e.store_when(e.owns(type, across_ctas), [(value, e.shared_pointer(at)) for value, at in zip(old, offsets)])
    if len(gf2.independent(ctas, of=local)) == len(ctas):
        (e.barrier if op.attrs.get("sem") in ("acquire", "acq_rel") else e.shared_barrier)()  # it passes an acquire on
        return [e.load(old[0].type, e.shared_pointer(at)) for at in offsets]
    e.program_barrier()
    values = [e.load_remote(old[0].type, at, owning_cta) for at in offsets]
    e.program_barrier()
    return values


@lowers(ops.atomic_rmw, scratch=atomic_scratch)
def _read_modify_write(e: Emitter, op: Op, pointers: Tile, values: Tile, masks: Tile | None) -> Tile:
    return _atomic(e, op, pointers, [values], masks)


@lowers(ops.atomic_cas, scratch=atomic_scratch)
def _compare_and_swap(e: Emitter, op: Op, pointers: Tile, expected: Tile, values: Tile) -> Tile:
    return _atomic(e, op, pointers, [expected, values], None)


@lowers(ops.program_id)
def _program_id(e: Emitter, op: Op) -> Tile:
    return [e.program_id(op.attrs["axis"])]


@lowers(ops.num_programs)
def _num_programs(e: Emitter, op: Op) -> Tile:
    return [e.num_programs(op.attrs["axis"])]
