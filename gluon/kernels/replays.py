"""Repeats a call's allocations and launches without the Python that decided on them.

The first call on arrays of some shapes, strides and dtypes runs in full, and is recorded. Later ones only allocate,
put their addresses into the recorded arguments and hand those to the driver. The native launcher does that if it can,
and then also serves the next lengths of a loop (see `runs`).
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Any

import gluon
from gluon import settings
from gluon.kernels.records import Record, Tape, current_tape
from gluon_runtime import native
from gluon_runtime.arrays import LIBRARIES, TORCH, library_of
from gluon_runtime.devices import chosen_device, environment_choice
from gluon_runtime.dispatch import enlist
from gluon_runtime.probes import profiles

if TYPE_CHECKING:
    from gluon.kernels.runs import Runs
    from gluon_runtime.native.shortcuts import Shortcut

MOST_RECORDS = 4096  # of one function
_MOST_NEW_IN_A_ROW = 9


def allocated(array: Any) -> Any:
    """Tells the recording, if there is one, of a new array."""
    if tape := current_tape.get():
        tape.fresh.append(array)
    return array


def launch(kernel: gluon.JITFunction, grid: tuple[int, ...], *args: Any, **options: Any) -> gluon.CompiledKernel:
    """`kernel[grid](*args, **options)` with every argument given by position, where a recording sees it."""
    tape = current_tape.get()
    return tape.launch(kernel, grid, args, options) if tape else kernel[grid](*args, **options)


def _read(args: Sequence[Any]) -> tuple[list[Any], list[Any], list[int]] | None:
    """The key, the arrays and their addresses, if such arguments can be replayed."""
    key, arrays, addresses = [], [], []
    for arg in args:
        if arg is None or type(arg) in (int, float, bool):
            key.append(arg if arg is None else repr(arg))  # which tells 0.0 from -0.0, and 1 from True
            continue
        library = LIBRARIES.get(type(arg)) or library_of(arg)
        if library is TORCH and not arg.is_sparse:  # the same as below, in fewer calls
            address = arg.data_ptr()
            key += arg.device, arg.dtype, arg.shape, arg.stride(), address & 15 and arg.is_neg()
        elif library and library.address_source:
            address, dtype, shape, strides = library.glance(arg)
            key += library, library.place(arg), dtype, shape, strides
        else:
            return None
        arrays.append(arg)
        addresses.append(address)
        key += address & 15 if address else None, addresses.index(address)  # a record may take one for the other
    return (key, arrays, addresses) if arrays else None


class Replayed:
    """`function(options, *args)`, where `options` is hashable, and `args` are arrays, numbers or None.

    The function allocates by `arrays.empty` or `workspace`, and launches by `launch`. It returns one of the arrays, or
    a tuple of them and None. It may depend on nothing but its options and numbers, the device, and what
    `arrays.describe` tells. It must change nothing else, since it may be run again on sketches of its arrays.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self._records: dict[Hashable, Record | bool | None] = {}  # None if it cannot be, and False if not yet
        self._shortcut: Shortcut | None = None
        self._runs: Runs | None = None
        self._entry = self._in_python
        self._calls = self._last_new_call = self._new_in_a_row = 0
        enlist(self)

    def __call__(self, *call: Any) -> Any:
        self._calls += 1
        return self._entry(*call)

    def forget(self) -> None:
        self._records.clear()
        self._new_in_a_row, self._runs = 0, None
        if self._shortcut:
            self._shortcut.forget()

    def _in_python(self, *call: Any) -> Any:
        if not (found := _read(call[1:])):
            return self.function(*call)
        key, arrays, addresses = found
        key = call[0], chosen_device(), environment_choice(), settings.changes(), bool(profiles.active), *key
        record = self._records.get(key, False)
        if record is None:
            return self.function(*call)
        if record and all(is_current() for is_current in record.guards):
            return record.repeat(call, arrays, addresses)
        if len(self._records) >= MOST_RECORDS:
            self._records.clear()
        if key not in self._records and (self._is_one_of_many() or (native.is_put_off() and native.is_enabled())):
            self._records[key] = False
            return self.function(*call)
        return self._record(key, call, arrays)

    def _is_one_of_many(self) -> bool:
        """Where each call has new shapes, recording only costs time, so a call must then come twice to be recorded.

        Ever more rarely, two in a row are recorded all the same, in case they start a run.
        """
        self._new_in_a_row = self._new_in_a_row + 1 if self._calls == self._last_new_call + 1 else 1
        self._last_new_call = self._calls
        return self._new_in_a_row > _MOST_NEW_IN_A_ROW and (self._new_in_a_row // 2).bit_count() > 1

    def _record(self, key: Hashable, call: tuple[Any, ...], arrays: list[Any]) -> Any:
        result = (tape := Tape()).run(self.function, call)
        record = tape.record(call, arrays, result)
        if not (record and self._teach_native(call, tape, record, len(arrays))):
            self._records[key] = record
        return result

    def _teach_native(self, call: tuple[Any, ...], tape: Tape, record: Record, count: int) -> bool:
        if record.probed or not native.is_enabled():
            return False
        from gluon.kernels.runs import Runs
        from gluon_runtime.native import shortcuts, structures

        if not (loaded := shortcuts.load()) or not (recipe := record.recipe(count)):
            return False
        if not self._shortcut:
            contexts = chosen_device, environment_choice, settings.changes
            self._shortcut = shortcuts.Shortcut(loaded, self._in_python, contexts)
            self._entry = self._shortcut.entry
        if not self._shortcut.teach(call, {}, [structures.EXACT] * len(call), count, recipe):
            return False
        runs = self._runs = self._runs or Runs()
        runs.extend(self._shortcut, self.function, call, tape, record)
        return True
