"""Integers to floats without the conversion unit, which takes only 16 elements of a multiprocessor in a cycle."""

from __future__ import annotations

from gluon.codegen.registry import lowers
from gluon.codegen.values import Reg, Tile, bit_width, i32, llvm_type
from gluon.core.dtypes import bfloat16, float16, float32
from gluon.ir import ops
from gluon.ir.nodes import Op
from gluon.nvidia.lower.emitter import NvidiaEmitter, nvidia_lowers
from gluon.nvidia.lower.narrow_floats import instruction

_BOTH = 0x10001  # repeats a 16-bit pattern
_HALF_1024, _HALF_ONE = 0x6400, 0x3C00  # from 1024 on, a float16 counts in ones
_BFLOAT_128, _BFLOAT_ONE = 0x4300, 0x3F80  # and a bfloat16 from 128
_MINUS = 0x8000


def _pairs(e: NvidiaEmitter, word: Reg, high: int) -> Tile:
    """The word's bytes as two pairs of 16 bits, each with `high` above it."""
    return [instruction(e, "prmt.b32", "i32", word, i32(high), i32(picks)) for picks in (0x4140, 0x4342)]


def _sum(e: NvidiaEmitter, type: str, one: int, a: Reg, b: Reg) -> Reg:
    """Before sm_90, bfloat16 has a multiply-add but no addition."""
    return instruction(e, f"fma.rn.{type}x2", "i32", a, i32(one * _BOTH), b)


def _halves(e: NvidiaEmitter, word: Reg, is_signed: bool) -> Tile:
    """A byte, made unsigned, is the mantissa of 1024 plus that byte."""
    bias = i32((_MINUS | _HALF_1024 | 0x80 * is_signed) * _BOTH)
    pairs = _pairs(e, e.xor(word, 0x80808080 * is_signed), _HALF_1024 >> 8)
    return [_sum(e, "f16", _HALF_ONE, pair, bias) for pair in pairs]


def _bfloats(e: NvidiaEmitter, pair: Reg, is_signed: bool) -> Reg:
    """The mantissa takes 7 bits. The eighth goes to the exponent of a second term: -128 or -256, or 0 if unsigned."""
    low = e.or_(e.and_(pair, 0x7F * _BOTH), _BFLOAT_128 * _BOTH)
    high = e.or_(e.and_(pair, 0x80 * _BOTH), (_BFLOAT_128 | _MINUS * is_signed) * _BOTH)
    if not is_signed:
        high = _sum(e, "bf16", _BFLOAT_ONE, high, i32((_MINUS | _BFLOAT_128 | 0x80) * _BOTH))
    return _sum(e, "bf16", _BFLOAT_ONE, low, high)


@nvidia_lowers(ops.sitofp, ops.uitofp)
def _to_float(e: NvidiaEmitter, op: Op, tile: Tile) -> Tile:
    to, width, is_signed = op.attrs["to"], bit_width(tile[0].type), op.kind is ops.sitofp
    varies = all(reg.const is None for reg in tile)
    if varies and width == 8 and to in (float16, bfloat16) and len(tile) % 4 == 0:
        if to is float16:
            words = [pair for word in e.pack(tile) for pair in _halves(e, word, is_signed)]
        else:
            words = [_bfloats(e, pair, is_signed) for word in e.pack(tile) for pair in _pairs(e, word, 0)]
        return e.unpack(words, llvm_type(to))
    # Only the conversion from 32 bits to 32 is quick. What that rounds is too large for a float16 anyway.
    if varies and 8 <= width <= 32 and (to is float16 or (width < 32 and to in (float32, bfloat16))):
        name = f"cvt.rn.f32.{'s' if is_signed else 'u'}32"
        wide = (e.cast("sext" if is_signed else "zext", reg, "i32") for reg in tile)
        return [e.cast("fptrunc", instruction(e, name, "float", reg), llvm_type(to)) for reg in wide]
    portable = lowers.find(op.kind)
    assert portable
    return portable.emit(e, op, tile)
