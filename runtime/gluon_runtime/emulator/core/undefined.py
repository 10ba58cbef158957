"""Follows never-written bits through registers. Loading and discarding them is legal, so the tracking is exact."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from gluon_runtime.emulator.core.code import Compute, Flow
from gluon_runtime.emulator.core.registers import UNSIGNED, Register, Window, size_of
from gluon_runtime.emulator.core.source import Side


@dataclass(eq=False, slots=True)
class Undefined:
    bits: np.ndarray  # set where the value that goes with it was never written
    source: Side  # the load that found them

    def like(self, bits: np.ndarray) -> Undefined:
        return Undefined(bits, self.source)


def fill(flags: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """All ones where a flag is set."""
    return np.negative(flags.astype(dtype))


class UndefinedRegisters:
    def __init__(self, lanes: int) -> None:
        self.lanes = lanes
        self.marks: dict[Register, Undefined] = {}  # only the registers that have such bits in some lane

    def find(self, registers: Sequence[Register], ids: np.ndarray) -> Undefined | None:
        found = None
        if not self.marks.keys().isdisjoint(registers):
            for row, register in enumerate(registers):
                if (mark := self.marks.get(register)) and np.count_nonzero(bits := mark.bits[ids]):
                    found = found or mark.like(np.zeros((len(registers), len(ids)), bits.dtype))
                    found.bits[row] = bits
        return found

    def assign(self, registers: Sequence[Register], ids: np.ndarray, undefined: Undefined | None) -> None:
        if undefined is None and self.marks.keys().isdisjoint(registers):
            return
        for row, register in enumerate(registers):
            if undefined and np.count_nonzero(undefined.bits[row]):
                old = self.marks.get(register)
                bits = old.bits if old else np.zeros(self.lanes, UNSIGNED[size_of(register)])
                bits[ids] = undefined.bits[row]
                self.marks[register] = undefined.like(bits)
            elif old := self.marks.get(register):
                old.bits[ids] = 0
                if not np.count_nonzero(old.bits):
                    del self.marks[register]

    def run(self, instruction: Compute, window: Window, ids: np.ndarray, guard: Undefined | None) -> None:
        """Run an instruction on a whole window, and update the marks of the lanes in `ids`."""
        spoiled = {each: found for each in instruction.reads if (found := self.find((each,), window.lane_ids))}
        if not spoiled and not guard:
            instruction.run(window)
            self.assign(instruction.writes, ids, None)
            return
        operands = {register: found.bits[0] for register, found in spoiled.items()}
        if instruction.flow in (Flow.COPY, Flow.BITS):
            results = _flip_and_compare(instruction, window, operands)
        else:
            instruction.run(window)
            results = _spread(instruction, len(window.lane_ids), operands)
        source = guard or next(iter(spoiled.values()))
        for register, bits in zip(instruction.writes, results):
            bits = bits[ids - window.start] | (fill(guard.bits[0] != 0, bits.dtype) if guard else bits.dtype.type(0))
            # Flipping a predicate must leave it 0 or 1, and the one-byte registers are mostly predicates.
            self.assign((register,), ids, source.like(np.minimum(bits, 1)[None] if bits.itemsize == 1 else bits[None]))


def _flip_and_compare(instruction: Compute, window: Window, operands: dict[Register, np.ndarray]) -> list[np.ndarray]:
    """Find what depends on the never-written bits by flipping them: each operand alone, then all at once."""
    trials = [[register] for register in operands] + ([list(operands)] if len(operands) > 1 else [])
    before = {register: window.bits(register).copy() for register in (*operands, *instruction.writes)}
    outcomes = []
    for trial in trials:
        for register in trial:
            window.bits(register)[...] ^= operands[register]
        instruction.run(window)
        outcomes.append([window.bits(register).copy() for register in instruction.writes])
        for register, bits in before.items():
            window.bits(register)[...] = bits
    instruction.run(window)
    results = [np.zeros_like(window.bits(register)) for register in instruction.writes]
    for outcome in outcomes:
        for result, register, other in zip(results, instruction.writes, outcome):
            result |= other ^ window.bits(register)
    return results


def _spread(instruction: Compute, lanes: int, operands: dict[Register, np.ndarray]) -> list[np.ndarray]:
    flow, halves = instruction.flow, np.zeros((lanes, 2), bool)
    for position, register in enumerate(instruction.reads):
        if (bits := operands.get(register)) is None:
            continue
        if flow in (Flow.HALVES, Flow.SPLIT) and bits.itemsize > 1:
            halves |= bits.view(UNSIGNED[bits.itemsize // 2]).reshape(-1, 2) != 0
        elif flow is Flow.PAIR:
            halves[:, 1 - position] |= bits != 0
        else:
            halves |= bits[:, None] != 0
    if flow is Flow.SPLIT:
        return [fill(halves[:, half], UNSIGNED[size_of(each)]) for half, each in enumerate(instruction.writes)]
    return [
        fill(halves, UNSIGNED[size // 2]).view(UNSIGNED[size])[:, 0] if size > 1 else halves.max(1).view(np.uint8)
        for size in map(size_of, instruction.writes)
    ]
