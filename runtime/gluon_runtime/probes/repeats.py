"""Repeats a launch on other arrays, in sight of the profiler and the sanitizer.

The usual replays hand raw addresses to the driver. These keep whole operands, which tell where each allocation ends.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from gluon_runtime.arrays import ArrayView
from gluon_runtime.descriptor import DescriptorView
from gluon_runtime.devices import Device
from gluon_runtime.kernel import Kernel
from gluon_runtime.operands import Operand, as_operand, checked_grid
from gluon_runtime.probes import profiles


class Repeat:
    """Each of `slots` has the index of one of a call's arrays, and that of the kernel's parameter which gets it."""

    def __init__(self, kernel: Kernel, device: Device, grid: Any, args: Any, slots: list[tuple[int, int]]) -> None:
        self._kernel, self._device, self._grid, self._slots = kernel, device, checked_grid(grid, kernel.metadata), slots
        self._operands = [_moved(as_operand(each), None, 0) for each in kernel._passed_values(args)]  # without arrays

    def run(self, arrays: Sequence[Any], addresses: Sequence[int], stream: int) -> None:
        operands = self._operands.copy()
        for number, at in self._slots:
            operands[at] = _moved(operands[at], arrays[number], addresses[number])
        kernel = profiles.to_launch(self._kernel) if profiles.active else self._kernel
        kernel._loaded_on(self._device).run(self._grid, operands, stream)


def _moved(operand: Operand, array: Any, address: int) -> Any:
    if isinstance(operand, DescriptorView):
        geometry = operand.geometry._replace(address=address)
        return operand._replace(base=_moved(operand.base, array, address), geometry=geometry)
    if isinstance(operand, ArrayView):
        return ArrayView(address, operand.dtype, operand.shape, operand.strides, operand.place, operand.library, array)
    return operand
