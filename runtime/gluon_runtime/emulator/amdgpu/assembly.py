"""Inline assembly: comments, waits, barriers, and the plain forms of common vector instructions."""

from __future__ import annotations

import re
from functools import partial

import numpy as np

from gluon_runtime.emulator.amdgpu import copies, waves
from gluon_runtime.emulator.amdgpu.arithmetic import join, to_integer
from gluon_runtime.emulator.amdgpu.decoder import Decoder
from gluon_runtime.emulator.amdgpu.emitter import Formula
from gluon_runtime.emulator.amdgpu.functions import FLOAT, TRANSCENDENTAL, VECTOR_ALU
from gluon_runtime.emulator.amdgpu.registry import Call, function
from gluon_runtime.emulator.amdgpu.types import F16, F32, I32, Type, Unsupported, Value, vector
from gluon_runtime.emulator.amdgpu.workgroups import COPIES

_FLOAT: dict[str, Formula] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "rndne": np.rint,
    "max": FLOAT["maxnum"],
    "min": FLOAT["minnum"],
    "exp": np.exp2,
    **{name: FLOAT[name] for name in ("fma", "floor", "ceil", "trunc")},
    **{name: TRANSCENDENTAL[name] for name in ("rcp", "rsq", "sqrt", "log", "sin", "cos")},
}
_INTEGER: dict[str, Formula] = {
    "mov": np.positive,
    "not": np.invert,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "max": np.maximum,
    "min": np.minimum,
    **dict.fromkeys(("add", "add_nc"), np.add),
    **dict.fromkeys(("sub", "sub_nc"), np.subtract),
    **dict.fromkeys(("lshrrev", "ashrrev"), lambda n, x: x >> (n & 31)),
    "lshlrev": lambda n, x: x << (n & 31),
    "mul_lo": np.multiply,
    "mul_hi": lambda a, b: a.astype(f"{a.dtype.kind}8") * b >> 32,
    "add3": lambda a, b, c: a + b + c,
    "or3": lambda a, b, c: a | b | c,
    "and_or": lambda a, b, c: a & b | c,
    "lshl_or": lambda a, n, c: a << (n & 31) | c,
    "lshl_add": lambda a, n, c: (a << (n & 31)) + c,
    "bfi": lambda mask, a, b: mask & a | ~mask & b,
    "bcnt_u32": lambda x, base: np.bitwise_count(x) + base,
    "alignbit": lambda high, low, n: (high.astype(np.uint64) << 32 | low) >> (n & 31),
    "bfe": VECTOR_ALU["ubfe"],
    "perm": VECTOR_ALU["perm"],
}
# The formula, the types of its operands and of its result, and whether its integers are signed.
_OPCODES: dict[str, tuple[Formula, Type, Type, bool]] = {
    **{f"v_{name}_{t.kind}": (formula, t, t, False) for name, formula in _FLOAT.items() for t in (F16, F32)},
    **{f"v_pk_{name}_f16": (formula, vector(F16, 2), vector(F16, 2), False) for name, formula in _FLOAT.items()},
    **{f"v_{name}_{s}32": (formula, I32, I32, s == "i") for name, formula in _INTEGER.items() for s in "bui"},
    "s_mov_b32": (np.positive, I32, I32, False),
    "v_cvt_f32_f16": (np.positive, F16, F32, False),
    "v_cvt_f16_f32": (np.positive, F32, F16, False),
    **{f"v_cvt_f32_{s}32": (np.positive, I32, F32, s == "i") for s in "ui"},
    **{f"v_cvt_{s}32_f32": (partial(to_integer, bits=32, signed=s == "i"), F32, I32, False) for s in "ui"},
}
_HINTS = ("s_nop", "v_nop", "s_setprio", "s_sleep", "s_wait_dscnt", "s_wait_loadcnt", "s_wait_storecnt")


def _source(d: Decoder, text: str, slots: list[Value], type: Type) -> Value:
    if re.fullmatch(r"\$\d+", text):
        return d.bitcast(slots[int(text[1:])], type)
    if re.fullmatch(r"-?\d+\.\d*", text) and type.is_float:
        return d.constant(type, int.from_bytes(np.array(float(text), f"<f{type.size}").tobytes(), "little"))
    if re.fullmatch(r"-?(\d+|0x[0-9a-fA-F]+)", text):
        return d.bitcast(d.constant(I32, int(text, 0)), type)
    raise Unsupported(f"the operand `{text}` in inline assembly")


def _statement(d: Decoder, call: Call, text: str, slots: list[Value]) -> None:
    opcode, *operands = text.replace(",", " ").split()
    opcode = opcode.removesuffix("_e32").removesuffix("_e64")
    if opcode == "s_barrier":
        waves.barrier(d, call)
    elif opcode == "s_waitcnt":
        if count := re.search(r"vmcnt\((\d+)\)|s_waitcnt (0)$", text):
            copies.wait(d, COPIES, int(count[1] or 0))
    elif opcode in _OPCODES and re.fullmatch(r"\$\d+", operands[0]):
        formula, source, result, signed = _OPCODES[opcode]
        value = d.map(formula, result, [_source(d, each, slots, source) for each in operands[1:]], signed)
        slots[int(operands[0][1:])] = d.bitcast(value, slots[int(operands[0][1:])].type)
    elif opcode not in _HINTS:
        raise Unsupported(f"`{text}` in inline assembly")


@function("asm")
def _assembly(d: Decoder, call: Call) -> Value:
    constraints = [each for each in call.suffix.split(",") if each and each[0] != "~"]
    outputs = call.type.members or ((call.type,) if call.type.widths else ())
    slots = [d.bitcast(d.constant(I32, 0), type) for type in outputs] + call.args
    for constraint, arg in zip(constraints[len(outputs) :], call.args):
        if constraint.isdigit():
            slots[int(constraint)] = d.bitcast(arg, outputs[int(constraint)])
    for line in call.name.splitlines():
        if text := re.split(";|//", line)[0].strip():
            _statement(d, call, text, slots)
    return join(call.type, slots[: len(outputs)])
