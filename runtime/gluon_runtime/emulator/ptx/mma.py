"""`mma.sync`: a warp multiplies matrices that it holds in registers.

Lane 4g + t holds, in register r: of A, row g + 8 (r % 2) and word 4 (r / 2) + t of K; of B, column g and word 4r + t;
of the accumulator, row g + 8 (r / 2) and column 2t + r % 2.
"""

from __future__ import annotations

import numpy as np

from gluon_runtime.emulator.core.registers import UNSIGNED, Lanes, Vector
from gluon_runtime.emulator.core.strand import Strand
from gluon_runtime.emulator.core.undefined import fill
from gluon_runtime.emulator.ptx.decoder import Decoder
from gluon_runtime.emulator.ptx.machine import Machine
from gluon_runtime.emulator.ptx.matrices import Operand, accumulate, decode, either, product_undefined, rows_undefined
from gluon_runtime.emulator.ptx.opcodes import Opcode, Unsupported, instruction


def _words(registers: np.ndarray, halves: int) -> np.ndarray:
    """From [register, lane] to [warp, row, word of K]."""
    count = len(registers) // halves
    fragments = registers.reshape(count, halves, -1, 8, 4).transpose(2, 1, 3, 0, 4)
    return np.ascontiguousarray(fragments).reshape(-1, 8 * halves, 4 * count)


def register_operand(strand: Strand, vector: Vector, lanes: Lanes, kind: str, halves: int) -> Operand:
    """`halves` is the number of blocks of 8 rows that a warp holds."""
    undefined = strand.undefined(vector, lanes)
    values = decode(_words(strand.window.gather(vector, lanes), halves), kind)
    return Operand(values, undefined and rows_undefined(undefined, _words(undefined.bits, halves)))


def _fragments(tiles: np.ndarray, packed: bool) -> np.ndarray:
    """From [warp, row, column] to [register, lane], or with two elements a lane if they share a register."""
    halves = tiles.shape[1] // 8
    parts = tiles.reshape(-1, halves, 8, 4, 2)
    return (
        parts.swapaxes(0, 1).reshape(halves, -1) if packed else parts.transpose(1, 4, 0, 2, 3).reshape(2 * halves, -1)
    )


@instruction("mma", r"sync|aligned|m(?:8|16)n8k\d+|row|col|satfinite|rn|b?f16|f32|f64|tf32|[su][48]|s32|e4m3|e5m2")
def _multiply(decoder: Decoder, op: Opcode, args: list[str]) -> None:
    result, a_kind, b_kind, addend = op.types
    word = "b64" if result == "f64" else "b32"
    d, a, b, c = (decoder.vector(text, result if result in ("f32", "f64") else word) for text in args)
    halves, packed = op.numbers(r"m(\d+)n8k\d+")[0] // 8, result == "f16"
    if (
        result != addend
        or ".row.col" not in op.text
        or len(a) != halves * len(b)
        or len(d) * (1 + packed) != 2 * halves
    ):
        raise Unsupported("the emulator does not know this shape or layout")
    bits, saturate = UNSIGNED[1 << d.bank], "satfinite" in op

    def run(machine: Machine, strand: Strand, lanes: Lanes) -> None:
        left, right = register_operand(strand, a, lanes, a_kind, halves), register_operand(strand, b, lanes, b_kind, 1)
        product = _fragments(left.values @ right.values.swapaxes(1, 2), packed)
        total = accumulate(product, np.ascontiguousarray(strand.window.gather(c, lanes)), result, saturate)
        if spoiled := product_undefined(left, right):
            spoiled = spoiled.like(np.ascontiguousarray(fill(_fragments(spoiled.bits, packed), total.dtype)).view(bits))
        strand.put(d, lanes, np.ascontiguousarray(total).view(bits), either(spoiled, strand.undefined(c, lanes)))

    decoder.effect(run, data=a.registers + b.registers + c.registers, writes=d.registers, together=32)
