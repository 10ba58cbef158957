"""The hardware's conversions to and from fp8, and those that round toward zero."""

from __future__ import annotations

from gluon.codegen.emitter import Emitter
from gluon.codegen.values import Reg, Tile, llvm_type
from gluon.core.dtypes import DType, bfloat16, float16, float32
from gluon.nvidia.lower.asm import Asm

_FP8 = {"fp8e4nv": "e4m3x2", "fp8e5": "e5m2x2"}


def instruction(e: Emitter, name: str, type: str, *args: Reg) -> Reg:
    asm = Asm(e, [type])
    return asm.run(f"{name} $0, {', '.join(map(asm, args))}", pure=True)[0]


def convert(e: Emitter, values: Tile, source: DType, to: DType, rounding: str) -> Tile | None:
    if rounding == "rtz" and source is float32 and to in (float16, bfloat16):
        return [e.bitcast(instruction(e, f"cvt.rz.{to.ir_name}.f32", "i16", value), llvm_type(to)) for value in values]
    if "fp8" not in e.target.features:
        return None
    pairs = [[values[i], values[(i + 1) % len(values)]] for i in range(0, len(values), 2)]
    if source.name in _FP8 and to in (float16, float32):
        words = [instruction(e, f"cvt.rn.f16x2.{_FP8[source.name]}", "i32", *e.pack(pair)) for pair in pairs]
        return [e.cast("fpext", half, llvm_type(to)) for half in e.unpack(words, "half")[: len(values)]]
    if to.name in _FP8 and source in (float16, float32) and rounding == "rtne":
        name = f"cvt.rn.satfinite.{_FP8[to.name]}.{'f32' if source is float32 else 'f16x2'}"
        words = [instruction(e, name, "i16", *(pair[::-1] if source is float32 else e.pack(pair))) for pair in pairs]
        return e.unpack(words, "i8")[: len(values)]
    return None
