"""Atomic updates. `operands` hold a piece for each lane, which `function(old, *operands)` sees as `dtype`."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from gluon_runtime.emulator.core import traffic
from gluon_runtime.emulator.core.cohort import Cohort
from gluon_runtime.emulator.core.registers import Lanes
from gluon_runtime.emulator.core.strand import Strand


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


def update_shared(
    cohort: Cohort,
    strand: Strand,
    lanes: Lanes,
    addresses: np.ndarray,
    offset: int,
    function: Callable,
    dtype: np.dtype,
    operands: list[np.ndarray],
) -> np.ndarray:
    size = operands[0].itemsize
    index, access, owner = cohort.shared.locate(strand, lanes, addresses, offset, size)
    if access and (undefined := cohort.shared.check_atomic(index, size, access, owner)):
        raise cohort.never_written(undefined, "an atomic operation")
    return _update(cohort.shared.pieces[size], index, function, dtype, operands)


def update_global(
    cohort: Cohort,
    strand: Strand,
    lanes: Lanes,
    addresses: np.ndarray,
    offset: int,
    function: Callable,
    dtype: np.dtype,
    operands: list[np.ndarray],
    arguments: tuple[int, ...] = (),
) -> np.ndarray:
    memory, found, size = cohort.memory, np.empty_like(operands[0]), operands[0].itemsize
    if cohort.profile:
        traffic.count_global(cohort, strand.ids(lanes), addresses.view(np.int64) + offset)
    for allocation, chosen, index in memory.locate(cohort, addresses, offset, size, arguments, "updated"):
        pieces = memory.writable(cohort, allocation, size)
        before = pieces.take(index).tobytes()
        found[chosen] = _update(pieces, index, function, dtype, [operand[chosen] for operand in operands])
        memory.changes += pieces.take(index).tobytes() != before
    return found
