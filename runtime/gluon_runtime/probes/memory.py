"""Memory that an instrumented kernel writes and the host reads."""

from __future__ import annotations

from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from gluon_runtime.arrays import ArrayView, array_info
from gluon_runtime.gpu import Gpu
from gluon_runtime.locks import Lock

_BLOCK_BYTES = 64 << 20  # The driver takes 60 us for an allocation of any size, so launches share them.
_ALIGNMENT = 256


class _Block:
    def __init__(self, gpu: Gpu | None, size: int) -> None:
        self.array: Any = gpu.empty(size, "u8") if gpu else np.zeros(size, np.uint8)
        self.view, self.size, self.taken = array_info(self.array), size, 0


_open_blocks: WeakValueDictionary[Gpu, _Block] = WeakValueDictionary()  # each lives as long as any part of it
_taking = Lock()


def _take(gpu: Gpu, size: int) -> tuple[_Block, int]:
    with _taking:
        block = _open_blocks.get(gpu)
        if block is None or block.taken + size > block.size:
            block = _open_blocks[gpu] = _Block(gpu, max(size, _BLOCK_BYTES))
        start = block.taken
        block.taken += size + -size % _ALIGNMENT
        return block, start


class Memory:
    """`size` bytes on `gpu`, or on the host for the emulator. Short-lived ones are `pooled`."""

    def __init__(self, gpu: Gpu | None, size: int, pooled: bool = False) -> None:
        self.gpu, self.size = gpu, size
        self._block, start = _take(gpu, size) if gpu and pooled else (_Block(gpu, size), 0)
        whole = self._block.view
        self.view = ArrayView(whole.address + start, "u8", (size,), (1,), whole.place, whole.library, whole.owner)

    def clear(self, size: int, stream: int) -> None:
        if self.gpu:
            self.gpu.call("MemsetD8Async", self.view.address, 0, size, stream)
        else:
            self._block.array[:size] = 0

    def read(self, start: int, size: int, stream: int = 0) -> bytes:
        """After the work on `stream`."""
        if not self.gpu:
            return self._block.array[start : start + size].tobytes()
        result = np.empty(size, np.uint8)
        self.gpu.copy(result.ctypes.data, self.view.address + start, size, stream)
        self.gpu.wait_for(stream)
        return result.tobytes()
