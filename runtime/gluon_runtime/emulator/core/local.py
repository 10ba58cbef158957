"""Each lane's private memory: stack arrays and the arguments of calls."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from gluon_runtime.emulator.core.registers import Lanes
from gluon_runtime.emulator.core.strand import Strand
from gluon_runtime.emulator.core.tracked import PIECES, as_bytes
from gluon_runtime.emulator.core.undefined import Undefined

if TYPE_CHECKING:
    from gluon_runtime.emulator.core.cohort import Cohort


class LocalMemory:
    def __init__(self, cohort: Cohort) -> None:
        self.cohort = cohort
        self.data = np.zeros((cohort.lane_count, -(-cohort.kernel.local_bytes // 32) * 32), np.uint8)
        self._undefined: Undefined | None = None

    def _locate(self, strand: Strand, lanes: Lanes, addresses: np.ndarray, offset: int, size: int) -> np.ndarray:
        frame = self.data.shape[1]
        offsets = addresses.astype(np.int32).astype(np.intp) + offset
        if offsets.min() < 0 or offsets.max() + size > frame:
            raise self.cohort.fault_here("out-of-bounds", "an address is outside the thread's local memory", "accessed")
        if np.count_nonzero(offsets % size):
            raise self.cohort.fault_here("misaligned", f"a local address is not aligned to {size}", "accessed")
        return (strand.ids(lanes) * frame + offsets) // size

    def load(
        self, strand: Strand, lanes: Lanes, addresses: np.ndarray, offset: int, size: int
    ) -> tuple[np.ndarray, Undefined | None]:
        index = self._locate(strand, lanes, addresses, offset, size)
        undefined = self._undefined and self._undefined.like(self._undefined.bits.reshape(-1, size)[index])
        return self.data.ravel().view(PIECES[size]).take(index), undefined

    def store(
        self,
        strand: Strand,
        lanes: Lanes,
        addresses: np.ndarray,
        offset: int,
        values: np.ndarray,
        undefined: Undefined | None = None,
    ) -> None:
        size = values.itemsize
        index = self._locate(strand, lanes, addresses, offset, size)
        self.data.ravel().view(PIECES[size])[index] = values
        if undefined:
            self._undefined = undefined.like(self._undefined.bits if self._undefined else np.zeros_like(self.data))
        if self._undefined:
            self._undefined.bits.reshape(-1, size)[index] = as_bytes(undefined.bits) if undefined else 0

    def copy(self, ids: np.ndarray, target: int, source: int, size: int) -> None:
        for memory in (self.data, self._undefined.bits) if self._undefined else (self.data,):
            memory[ids, target : target + size] = memory[ids, source : source + size]
