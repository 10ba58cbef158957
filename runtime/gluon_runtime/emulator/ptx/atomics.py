"""`atom` and `red`, and the operations that they share with the reducing copies."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from gluon_runtime.emulator.core import traffic
from gluon_runtime.emulator.core.floats import flush
from gluon_runtime.emulator.core.registers import DTYPES, UNSIGNED, Lanes
from gluon_runtime.emulator.core.strand import Strand
from gluon_runtime.emulator.ptx.decoder import Decoder
from gluon_runtime.emulator.ptx.floating import extreme
from gluon_runtime.emulator.ptx.machine import Machine
from gluon_runtime.emulator.ptx.memory import (
    Address,
    absolute,
    observe,
    publish,
    stored_undefined,
    to_pieces,
    to_registers,
)
from gluon_runtime.emulator.ptx.opcodes import ORDERING, SCALARS, SHARED, Opcode, instruction, size_of_type

_OPERATIONS: dict[str, Callable] = {
    "add": np.add,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "inc": lambda old, limit: np.where(old >= limit, 0, old + 1),
    "dec": lambda old, limit: np.where((old == 0) | (old > limit), limit, old - 1),
    "exch": lambda old, new: new,
    "cas": lambda old, expected, new: np.where(old == expected, new, old),
}
OPERATIONS = "|".join(_OPERATIONS)


def operation(op: Opcode, kind: str) -> Callable:
    name = op.pick(*_OPERATIONS)
    return extreme(name == "min", keep_nan=False) if "f" in kind and name in ("min", "max") else _OPERATIONS[name]


def _update(pieces: np.ndarray, index: np.ndarray, function: Callable, dtype: np.dtype, operands: list) -> np.ndarray:
    """Apply each lane's operation in turn, and return what each found. Lanes that collide go in separate rounds."""
    order = index.argsort(kind="stable")
    ranked, positions = index[order], np.arange(len(index))
    turns = positions - np.maximum.accumulate(np.where(np.diff(ranked, prepend=-1) != 0, positions, 0))
    found = np.empty(len(index), pieces.dtype)
    for turn in range(turns.max() + 1):
        now = order[turns == turn]
        found[now] = old = pieces.take(index[now])
        new = function(old.view(dtype), *(operand[now].view(dtype) for operand in operands))
        pieces[index[now]] = new.astype(dtype, copy=False).view(pieces.dtype)
    return found


@instruction(
    "atom red", "|".join([OPERATIONS, SCALARS, ORDERING, SHARED, "global|b?f16x2|noftz|v[248]|L2::cache_hint"])
)
def _atomic(decoder: Decoder, op: Opcode, args: list[str]) -> None:
    target = decoder.vector(args.pop(0), op.type) if op.name == "atom" else None
    address = Address(decoder, op, args[0])
    sources = [decoder.vector(text, op.type) for text in args[1 : 3 if "cas" in op else 2]]
    word, dtype = UNSIGNED[size_of_type(op.type)], DTYPES[op.type.partition("x")[0]]
    size, offset, function = word.itemsize * len(sources[0]), address.offset, operation(op, op.type)
    # In global memory, float32 sums flush subnormals.
    in_global = (lambda a, b: flush(flush(a) + flush(b))) if op.type == "f32" and "add" in op else function
    if address.space != "global":
        decoder.stores_shared(size)
    if address.space != "shared":
        decoder.kernel.batchable = False

    def update_shared(
        machine: Machine, strand: Strand, lanes: Lanes, addresses: np.ndarray, operands: list
    ) -> np.ndarray:
        index, access, owner = machine.shared.locate(strand, lanes, addresses, offset, size)
        if access and (undefined := machine.shared.check_atomic(index, size, access, owner)):
            raise machine.never_written(undefined, "an atomic operation")
        return _update(machine.shared.pieces[size], index, function, dtype, operands)

    def update_global(
        machine: Machine, strand: Strand, lanes: Lanes, addresses: np.ndarray, operands: list
    ) -> np.ndarray:
        memory, found = machine.memory, np.empty_like(operands[0])
        if machine.profile:
            traffic.count_global(machine, strand.ids(lanes), absolute(addresses, offset))
        arguments = machine.kernel.pointers.get(address.base, ())
        for allocation, chosen, index in memory.locate(machine, addresses, offset, size, arguments, "updated"):
            pieces = memory.writable(machine, allocation, size)
            before = pieces.take(index).tobytes()
            found[chosen] = _update(pieces, index, in_global, dtype, [operand[chosen] for operand in operands])
            memory.changes += pieces.take(index).tobytes() != before
        return found

    def run(machine: Machine, strand: Strand, lanes: Lanes) -> None:
        for space, part, addresses in address.split(strand, lanes):
            for source in sources:
                if undefined := stored_undefined(strand, source, part, word):
                    raise machine.never_written(undefined, "an atomic operation")
            operands = [to_pieces(strand.window.gather(source, part), word) for source in sources]
            found = (update_global if space == "global" else update_shared)(machine, strand, part, addresses, operands)
            if op.pick("acquire", "acq_rel"):
                observe(machine, strand, part, absolute(addresses, offset))
            if op.pick("release", "acq_rel"):
                publish(machine, strand, part, absolute(addresses, offset))
            if target:
                machine.poll(strand, part, addresses, found)
                strand.put(target, part, to_registers(found, word, len(target)))

    data = tuple(register for source in sources for register in source.registers)
    decoder.effect(run, (address.base,), data=data, writes=target.registers if target else ())
