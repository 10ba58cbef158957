"""Global memory: the host's own arrays, at their true addresses."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np

from gluon_runtime.emulator.arguments import Argument, Descriptor, Pointer
from gluon_runtime.emulator.core.source import plural
from gluon_runtime.emulator.core.tracked import PIECES, as_bytes
from gluon_runtime.emulator.options import reachable_arrays
from gluon_runtime.errors import KernelFault
from gluon_runtime.program import Param

if TYPE_CHECKING:
    from gluon_runtime.emulator.core.cohort import Cohort

_ORIGIN_BITS = 20  # a writer is `1 + its cluster << _ORIGIN_BITS | origin`
Clusters = np.ndarray | int  # of the grid: the one that acts, or one for each piece


def address_of(array: np.ndarray) -> int:
    return array.__array_interface__["data"][0]


def aligned_bytes(size: int, fill: int = 0) -> np.ndarray:
    raw = np.full(size + 256, fill, np.uint8) if fill else np.zeros(size + 256, np.uint8)
    return raw[-address_of(raw) % 256 :][:size]


class Allocation:
    def __init__(self, name: str, storage: np.ndarray) -> None:
        self.name, self.storage = name, storage
        self.start = address_of(storage)
        self.stop = self.start + len(storage)
        self._pieces: dict[int, tuple[int, np.ndarray]] = {}
        # For each cell: who stored to it last, and when. Cells shrink to the narrowest store.
        self.cell = 0
        self.writers = np.zeros(0, np.int64)

    def pieces(self, size: int) -> tuple[int, np.ndarray]:
        """The aligned pieces that lie wholly inside, and the address of the first."""
        if size not in self._pieces:
            inner = self.storage[-self.start % size :]
            self._pieces[size] = self.start + -self.start % size, inner[: len(inner) // size * size].view(PIECES[size])
        return self._pieces[size]

    def cells(self, index: np.ndarray, size: int, writing: bool) -> np.ndarray:
        """The cells of some pieces, as [piece, cell]."""
        if not self.cell:
            self.cell = size
            self.writers = np.zeros((len(self.storage) + 64) // size + 1, np.int64)
        elif writing and size < self.cell:
            self.cell, self.writers = size, np.repeat(self.writers, self.cell // size)
        skipped = self.pieces(size)[0] - (self.start & -32)
        if size == self.cell:
            return (index + skipped // size)[:, None]
        return ((index * size + skipped) // self.cell)[:, None] + np.arange(max(size // self.cell, 1))


class GlobalMemory:
    """Also finds conflicts between clusters.

    Clocks for a whole grid would grow with it, so the order between clusters is judged by time alone: a store comes
    before an access if its cluster has since released and the other has then acquired, at whatever addresses.
    """

    def __init__(self, params: Sequence[Param], args: Sequence[Argument], find_races: bool) -> None:
        self.allocations: list[Allocation] = []
        self.find_races = find_races
        self.changes = 0  # rises with every store, so that a spinning CTA can tell when to look again
        self._params = params
        self._pointers = [arg.base if isinstance(arg, Descriptor) else arg for arg in args]
        self._of_argument = [
            self.add(f"`{param.name}`", arg.storage) if isinstance(arg, Pointer) and arg.storage is not None else None
            for param, arg in zip(params, self._pointers)
        ]
        flat = (array.ravel("K").view(np.uint8) for array in reachable_arrays())
        self._registered = [self.add(f"reachable array {index}", storage) for index, storage in enumerate(flat)]
        self._candidates: dict[tuple[int, ...], list[Allocation]] = {(): self.allocations}
        self._time = 1
        self._times: dict[Allocation, np.ndarray] = {}  # of each cell's last store; absent until something releases
        self._released: dict[int, int] = {}
        self._acquired: dict[int, int] = {}

    def add(self, name: str, storage: np.ndarray) -> Allocation:
        new = Allocation(name, storage)
        for old in self.allocations:
            if (old.start, old.stop, old.storage.flags.writeable) == (new.start, new.stop, storage.flags.writeable):
                return old
        self.allocations.append(new)
        return new

    def candidates(self, arguments: tuple[int, ...]) -> list[Allocation]:
        """Where an address that derives from some arguments, or from no known one, may point."""
        if arguments not in self._candidates:
            own = (self._of_argument[index] for index in arguments)
            self._candidates[arguments] = [allocation for allocation in own if allocation] + self._registered
        return self._candidates[arguments]

    def find(self, cohort: Cohort, address: int, size: int, verb: str, anchor: int | None = None) -> Allocation:
        """The allocation that holds some bytes, and also the address `anchor`."""
        around = [each for each in self.allocations if anchor is None or each.start <= anchor < each.stop]
        for allocation in around:
            if allocation.start <= address and address + size <= allocation.stop:
                return allocation
        raise self._outside(cohort, around, (), address, size, verb)

    def read_from(self, cohort: Cohort, address: int, limit: int = 4096) -> bytes:
        """The bytes from an address on, as for a string."""
        allocation = self.find(cohort, address, 1, "read")
        return allocation.storage[address - allocation.start :][:limit].tobytes()

    def locate(
        self, cohort: Cohort, addresses: np.ndarray, offset: int, size: int, arguments: tuple[int, ...], verb: str
    ) -> list[tuple[Allocation, slice | np.ndarray, np.ndarray]]:
        """For each allocation that some addresses lie in: which of them do, and the indices of their pieces."""
        signed, shift = addresses.view(np.int64), size.bit_length() - 1
        candidates = self.candidates(arguments)
        first = signed.item(0) + offset
        for allocation in candidates:
            if allocation.start <= first < allocation.stop:
                start, pieces = allocation.pieces(size)
                index = signed - (start - offset)
                bits = int(np.bitwise_or.reduce(index))
                if bits >= 0 and not bits & size - 1:
                    index >>= shift
                    if bits >> shift < len(pieces) or index.item(index.argmax()) < len(pieces):
                        return [(allocation, slice(None), index)]
        return list(self._locate_each(cohort, signed + offset, size, arguments, verb))

    def _locate_each(
        self, cohort: Cohort, addresses: np.ndarray, size: int, arguments: tuple[int, ...], verb: str
    ) -> Iterator[tuple[Allocation, np.ndarray, np.ndarray]]:
        left = np.ones(len(addresses), bool)
        for allocation in self.candidates(arguments):
            inside = left & (allocation.start <= addresses) & (addresses <= allocation.stop - size)
            if len(askew := addresses[inside & (addresses % size != 0)]):
                headline = (
                    f"a {size}-byte access at byte {askew[0] - allocation.start} of {allocation.name} is misaligned"
                )
                raise cohort.fault_here("misaligned", headline, verb)
            if np.count_nonzero(inside):
                yield allocation, np.flatnonzero(inside), (addresses[inside] - allocation.pieces(size)[0]) // size
            left &= ~inside
        if np.count_nonzero(left):
            raise self._outside(cohort, self.candidates(arguments), arguments, int(addresses[left][0]), size, verb)

    def _outside(
        self, cohort: Cohort, near: list[Allocation], arguments: tuple[int, ...], address: int, size: int, verb: str
    ) -> KernelFault:
        what = f"{plural(size, 'byte')} at"
        nearest = min(near, key=lambda each: max(each.start - address, address - each.stop), default=None)
        if nearest is None or not (arguments or abs(address - nearest.start) < 1 << 36):
            names = " or ".join(f"`{self._params[index].name}`" for index in arguments)
            headline = f"{what} address {address:#x}, " + (f"from the null pointer {names}" if names else "in no array")
            advice = "" if names else "If the kernel finds this address in memory, pass its array to `reachable`."
            return cohort.fault_here("out-of-bounds", headline, verb, advice=advice)
        name = next((f"`{self._params[i].name}`" for i in arguments if self._of_argument[i] is nearest), nearest.name)
        distance = address - nearest.start
        headline = f"{what} offset {distance} of {name}, whose allocation has {plural(len(nearest.storage), 'byte')}"
        advice = "Check the mask and the offsets."
        if distance < -(1 << 24):
            advice = "An offset may have wrapped around 32 bits: compute it in int64."
        return cohort.fault_here("out-of-bounds", headline, verb, advice=advice)

    def check_load(self, cohort: Cohort, allocation: Allocation, index: np.ndarray, size: int, by: Clusters) -> None:
        cells = allocation.cells(index, size, writing=False)
        if (unordered := self._unordered(allocation, cells, by)) is not None:
            raise self._race(cohort, allocation, cells, unordered, by, "read")

    def writable(self, cohort: Cohort, allocation: Allocation, size: int) -> np.ndarray:
        if not allocation.storage.flags.writeable:
            raise cohort.fault_here("out-of-bounds", f"{allocation.name} is read-only", "written")
        return allocation.pieces(size)[1]

    def store(
        self, cohort: Cohort, allocation: Allocation, index: np.ndarray, values: np.ndarray, by: Clusters
    ) -> None:
        size = values.itemsize
        pieces = self.writable(cohort, allocation, size)
        self.changes += 1
        if not self.find_races:
            pieces[index] = values
            return
        cells = allocation.cells(index, size, writing=True)
        if (unordered := self._unordered(allocation, cells, by)) is not None:
            self._demand_equal(cohort, allocation, cells, unordered, values, pieces.take(index), by)
        pieces[index] = values
        writer = (by + 1) << _ORIGIN_BITS | cohort.origin.index
        if isinstance(writer, int):
            allocation.writers[cells] = writer
        else:
            allocation.writers[cells] = writer[:, None]
            if np.count_nonzero(lost := allocation.writers.take(cells) != writer[:, None]):
                self._demand_equal(cohort, allocation, cells, lost, values, pieces.take(index), by)
        if self._released:
            self._store_times(allocation)[cells] = self._time

    def release(self, cluster: int) -> None:
        self._time += 1
        self._released[cluster] = self._time

    def acquire(self, cluster: int) -> None:
        self._acquired[cluster] = self._time

    def forget(self, cluster: int) -> None:
        self._acquired.pop(cluster, None)

    def _store_times(self, allocation: Allocation) -> np.ndarray:
        times = self._times.get(allocation)
        if times is None or len(times) != len(allocation.writers):
            count = len(allocation.writers)
            times = np.zeros(count, np.int64) if times is None else np.repeat(times, count // len(times))
            self._times[allocation] = times
        return times

    def _unordered(self, allocation: Allocation, cells: np.ndarray, by: Clusters) -> np.ndarray | None:
        """Which of some cells another cluster has stored to, with nothing to order that before now."""
        writers = allocation.writers.take(cells)
        if not np.count_nonzero(writers):
            return None
        others = (writers >> _ORIGIN_BITS) - 1
        unordered = (others >= 0) & (others != (by if isinstance(by, int) else by[:, None]))
        if isinstance(by, int) and by in self._acquired and np.count_nonzero(unordered):
            times = self._store_times(allocation).take(cells)
            for other in np.unique(others[unordered]).tolist():
                unordered &= (others != other) | (times >= min(self._released.get(other, 0), self._acquired[by]))
        return unordered if np.count_nonzero(unordered) else None

    def _demand_equal(
        self,
        cohort: Cohort,
        allocation: Allocation,
        cells: np.ndarray,
        suspect: np.ndarray,
        values: np.ndarray,
        held: np.ndarray,
        by: Clusters,
    ) -> None:
        differs = (as_bytes(values) != as_bytes(held)).reshape(*cells.shape, -1).any(2)
        if np.count_nonzero(clash := suspect & differs):
            raise self._race(cohort, allocation, cells, clash, by, "written with another value")

    def _race(
        self, cohort: Cohort, allocation: Allocation, cells: np.ndarray, bad: np.ndarray, by: Clusters, verb: str
    ) -> KernelFault:
        piece, part = np.argwhere(bad)[0]
        cell = int(cells[piece, part])
        other, origin = divmod(int(allocation.writers[cell]), 1 << _ORIGIN_BITS)
        name = cohort.launch.name_cluster
        sides = [
            (f"first written by {name(other - 1)}", cohort.kernel.source.origins[origin]),
            (f"then {verb} by {name(by if isinstance(by, int) else int(by[piece]))}", cohort.origin),
        ]
        offset = max(cell * allocation.cell - allocation.start % 32, 0)
        advice = "CTAs run in any order. Give each its own addresses, or order them with release and acquire atomics."
        return cohort.fault("race", f"nothing orders two accesses to byte {offset} of {allocation.name}", sides, advice)
