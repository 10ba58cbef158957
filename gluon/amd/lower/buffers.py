"""Buffer instructions. A masked lane gets an offset out of range, where loads give zero and stores vanish."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from gluon.amd import ops as amd
from gluon.amd.lower.emitter import AmdEmitter, amd_lowers
from gluon.amd.lower.global_memory import SCOPES
from gluon.amd.plans.widths import width_of
from gluon.codegen.lower import memory
from gluon.codegen.registry import lowers
from gluon.codegen.values import TRUE, Reg, Tile, bit_width, const, i32, llvm_type, mangled, vector_type
from gluon.ir import ops
from gluon.ir.nodes import Op
from gluon.ir.types import TensorType

_RECORDS = 1 << 31  # bytes, so that every offset that is not negative is in range
_CENTRED_RECORDS = (1 << 32) - 4096  # for signed offsets. An immediate cannot make a masked lane's offset wrap
_IMMEDIATE = (1 << 12) - 1  # an instruction adds this much to an offset for free
_FORMAT, _RAW_ON_RDNA = 0x27000, 0x31000000  # the flags of a resource: 32-bit data; checked against the size alone
_LARGE_TILE, _LONG_CHAIN = 32, 8  # a thread's elements, and the instructions that compute each
_ALL_BUT_VALU = 0x3FC  # what may cross a sched_barrier
_VOLATILE = 1 << 31
_STREAMING, _COHERENT = 3, 17  # gfx942's bits sc0 + nt, and sc0 + sc1
_ATOMICS = {"exch": "swap", "max": "smax", "min": "smin"}


def _start(size: int) -> int:
    """The offset of the pointer in its buffer."""
    return size // 2 if size == _CENTRED_RECORDS else 0


def resource(e: AmdEmitter, base: Reg, size: int = _RECORDS) -> Reg:
    flags = _FORMAT | _RAW_ON_RDNA * ("rdna_buffers" in e.target.features)
    base = e.advance(base, i32(-_start(size)), 1) if _start(size) else base
    return e.amdgcn("ptr addrspace(8)", "make.buffer.rsrc.p8.p1", base, const("i16", 0), const("i64", size), i32(flags))


def byte_offset(e: AmdEmitter, offset: Reg, itemsize: int, mask: Reg, size: int = _RECORDS) -> Reg:
    """A small constant is added last, so that accesses under one mask share a register."""
    offset = e.mul(offset, itemsize)
    small = offset.offset & _IMMEDIATE if offset.offset > 0 else 0
    return e.add(e.select(mask, e.add(offset, _start(size) - small), i32(size)), small)


def cache_bits(e: AmdEmitter, op: Op) -> int:
    if "streaming_cache" not in e.target.features:
        return 0
    streaming, coherent = ("cs", "wt") if op.kind is amd.buffer_store else ("cg", "cv")
    return {streaming: _STREAMING, coherent: _COHERENT}.get(op.attrs["cache"], 0)


def _starts(e: AmdEmitter, op: Op, count: int, itemsize: int) -> range:
    width = width_of(op, e.plan.axis)
    e.unit.note("accesses", op, op=op.kind.called, bits=8 * width * itemsize, count=count // width)
    return range(0, count, width)


@amd_lowers(amd.buffer_load)
def _load(e: AmdEmitter, op: Op, base: Tile, offsets: Tile, _: Tile, masks: Tile | None, others: Tile | None) -> Tile:
    dtype, values = op.result.type.dtype, []
    starts = _starts(e, op, len(offsets), dtype.itemsize)
    bits, policy = 8 * dtype.itemsize * starts.step, cache_bits(e, op) | _VOLATILE * (op.attrs["cache"] == "cv")
    type = vector_type(max(bits // 32, 1), f"i{min(bits, 32)}")
    size = _CENTRED_RECORDS if amd.CENTRED.get(op) else _RECORDS
    for i in starts:
        mask = masks[i] if masks else TRUE
        where = resource(e, base[0], size), byte_offset(e, offsets[i], dtype.itemsize, mask, size), i32(0)
        words = e.elements(e.perform(f"raw.ptr.buffer.load.{mangled(type)}", *where, i32(policy), type=type))
        if others and any(other.const != 0 for other in others[i : i + starts.step]):
            words = [e.select(mask, *pair) for pair in zip(words, e.pack(others[i : i + starts.step]))]
        values += e.unpack(words, llvm_type(dtype))
    return values


def _ends_long_epilogue(e: AmdEmitter, op: Op, count: int) -> bool:
    """LLVM would compute the whole tile before it stores any, and so hold all the intermediate values at once."""
    return count >= _LARGE_TILE and e.since_last_effect() >= _LONG_CHAIN * count and op in e.function.body.ops


@amd_lowers(amd.buffer_store)
def _store(e: AmdEmitter, op: Op, values: Tile, base: Tile, offsets: Tile, _: Tile, masks: Tile | None) -> None:
    type = op["value"].type
    starts, owner = _starts(e, op, len(offsets), type.dtype.itemsize), e.owns(type)
    in_pieces = starts.step >= 4 and _ends_long_epilogue(e, op, len(values))
    with e.on_demand() if in_pieces else nullcontext():
        for i in starts:
            data = e.vector(e.pack(values[i : i + starts.step]))
            offset = byte_offset(e, offsets[i], type.dtype.itemsize, e.all_of(owner, masks[i] if masks else None))
            where = resource(e, base[0]), offset, i32(0)
            e.perform(f"raw.ptr.buffer.store.{mangled(data.type)}", data, *where, i32(cache_bits(e, op)))
            if in_pieces and i != starts[-1]:
                e.perform("sched.barrier", i32(_ALL_BUT_VALU))


# Atomics


@contextmanager
def _fenced(e: AmdEmitter, op: Op) -> Iterator[None]:
    """The atomics of a tile are relaxed, and share the fences, which flush whole caches."""
    if op.attrs["sem"] in ("release", "acq_rel"):
        e.fence("release", SCOPES[op.attrs["scope"]])
    yield
    if op.attrs["sem"] in ("acquire", "acq_rel"):
        e.fence("acquire", SCOPES[op.attrs["scope"]])


@amd_lowers(ops.atomic_rmw, ops.atomic_cas, scratch=memory.atomic_scratch)
def _atomic(e: AmdEmitter, op: Op, *operands: Tile | None) -> Tile:
    portable = lowers.find(op.kind)
    assert portable
    if not isinstance(op.result.type, TensorType):
        return portable.emit(e, op, *operands)
    with _fenced(e, op):
        return portable.emit(e, op, *operands)


def _buffer_atomic(e: AmdEmitter, op: Op, base: Reg, offsets: Tile, operands: list[Tile], masks: Tile | None) -> Tile:
    """Only CDNA's buffer atomics reach as far as the whole GPU by themselves. Elsewhere LLVM picks a global one."""
    dtype, kind = op.result.type.dtype, op.attrs.get("kind", "cmpswap")
    width = min(width_of(op, e.plan.axis), e.atomic_width(op))
    is_native = "mfma" in e.target.features and op.attrs["scope"] != "sys" and dtype.itemsize * width >= 4
    is_native &= dtype.is_bf16() <= ("bf16_atomics" in e.target.features) and (dtype.itemsize >= 4 or kind == "fadd")
    is_native &= kind != "fadd" or "float_atomics" in e.target.features
    owner, old = e.owns(op.result.type), []
    with _fenced(e, op):
        for i in range(0, len(offsets), width):
            mask, parts = e.all_of(owner, masks[i] if masks else None), [tile[i : i + width] for tile in operands]
            if not is_native:
                old += e.atomic(op, e.advance(base, offsets[i], dtype.itemsize), mask, parts, True)
                continue
            data = [e.vector(part) for part in reversed(parts)]
            type = data[0].type if kind == "fadd" else f"i{bit_width(data[0].type)}"
            where = resource(e, base), byte_offset(e, offsets[i], dtype.itemsize, mask), i32(0), i32(0)
            name = f"raw.ptr.buffer.atomic.{_ATOMICS.get(kind, kind)}.{mangled(type)}"
            found = e.perform(name, *(e.bitcast(each, type) for each in data), *where, type=type)
            old += e.elements(e.bitcast(found, data[0].type))
    return memory.share_results(e, op, old) if op in e.plan.shared.of else old


@amd_lowers(amd.buffer_atomic_rmw, scratch=memory.atomic_scratch)
def _update(e: AmdEmitter, op: Op, values: Tile, base: Tile, offsets: Tile, _: Tile, masks: Tile | None) -> Tile:
    return _buffer_atomic(e, op, base[0], offsets, [values], masks)


@amd_lowers(amd.buffer_atomic_cas, scratch=memory.atomic_scratch)
def _swap(e: AmdEmitter, op: Op, base: Tile, offsets: Tile, expected: Tile, values: Tile, _: Tile) -> Tile:
    return _buffer_atomic(e, op, base[0], offsets, [expected, values], None)
