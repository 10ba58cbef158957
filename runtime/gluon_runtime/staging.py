"""Mirrors arrays in the other memory: host arrays for a GPU, GPU arrays for the emulator.

Whole allocations are mirrored, each once, so that views keep their aliasing and their alignment.
"""

from __future__ import annotations

import ctypes
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from gluon_runtime.arrays import ArrayView

if TYPE_CHECKING:
    from gluon_runtime.gpu import Gpu

ALIGNMENT = 256  # a mirror's addresses equal the original's modulo this


@dataclass
class Region:
    start: int
    stop: int
    views: list[ArrayView] = field(default_factory=list)

    @property
    def size(self) -> int:
        return self.stop - self.start

    def mirror_in(self, allocation: int) -> int:
        return allocation + (self.start - allocation) % ALIGNMENT

    @property
    def writable(self) -> bool:
        return not all(view.readonly for view in self.views)

    def is_owned(self) -> bool:
        """Whether one writable argument holds every byte, so that no other thread has a right to any."""
        return any(not view.readonly and np.prod(view.shape) * view.itemsize == self.size for view in self.views)


def regions_of(views: Iterable[ArrayView]) -> list[Region]:
    regions: list[Region] = []
    for storage, view in sorted(((view.storage(), view) for view in views), key=lambda pair: pair[0].start):
        if not regions or storage.start >= regions[-1].stop:
            regions.append(Region(storage.start, storage.stop))
        regions[-1].stop = max(regions[-1].stop, storage.stop)
        regions[-1].views.append(view)
    return regions


def host_bytes(addresses: range) -> np.ndarray:
    """Host memory as an array, without a copy. The caller keeps the memory alive."""
    if not addresses:
        return np.empty(0, np.uint8)
    return np.frombuffer(memoryview((ctypes.c_char * len(addresses)).from_address(addresses.start)), np.uint8)


@contextmanager
def on_gpu(gpu: Gpu, views: Iterable[ArrayView], stream: int) -> Iterator[dict[ArrayView, int]]:
    """Copies host arrays in, gives what to add to the address of each, and afterwards copies them back."""
    with ExitStack() as cleanup:
        shifts, copies = dict[ArrayView, int](), []
        for region in regions_of(views):
            allocation = gpu.allocate(region.size + ALIGNMENT)
            cleanup.callback(gpu.release, allocation)
            mirror = region.mirror_in(allocation)
            shifts |= dict.fromkeys(region.views, mirror - region.start)
            host = host_bytes(range(region.start, region.stop))
            before = host if region.is_owned() or not region.writable else host.copy()
            gpu.copy(mirror, before.ctypes.data, region.size, stream)
            copies.append((region, mirror, host, before))
        yield shifts
        for region, mirror, host, before in copies:
            if region.writable:
                after = host if before is host else np.empty_like(host)
                gpu.copy(after.ctypes.data, mirror, region.size, stream)
                if after is not host:  # other threads may be at work on the rest of the allocation
                    gpu.wait_for(stream)
                    np.copyto(host, after, where=after != before)
        gpu.wait_for(stream)


@contextmanager
def on_host(gpu: Gpu, views: Iterable[ArrayView]) -> Iterator[dict[ArrayView, int]]:
    """Copies GPU arrays out, gives what to add to the address of each, and afterwards copies them back."""
    gpu.synchronize()
    shifts, copies = dict[ArrayView, int](), []
    for region in regions_of(views):
        allocation = np.empty(region.size + ALIGNMENT, np.uint8)
        mirror = region.mirror_in(allocation.ctypes.data)
        shifts |= dict.fromkeys(region.views, mirror - region.start)
        gpu.copy(mirror, region.start, region.size, 0)
        copies.append((region, mirror, allocation))
    gpu.wait_for(0)
    yield shifts
    for region, mirror, _ in copies:
        if region.writable:
            gpu.copy(region.start, mirror, region.size, 0)
    gpu.wait_for(0)
