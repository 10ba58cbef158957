"""Repeats a call's allocations and launches without the Python that decided on them.

The first call on arrays of some shapes, strides and dtypes runs in full, and is recorded. Later ones only allocate,
put their addresses into the recorded arguments and hand those to the driver. The native launcher does that if it can.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from contextvars import ContextVar
from operator import itemgetter
from typing import TYPE_CHECKING, Any, NamedTuple

import gluon
from gluon import settings
from gluon_runtime import native
from gluon_runtime.arrays import LIBRARIES, TORCH, Library, library_of
from gluon_runtime.devices import chosen_device, environment_choice
from gluon_runtime.dispatch import enlist
from gluon_runtime.probes import profiles

if TYPE_CHECKING:
    from gluon_runtime.native.recipes import Recipe
    from gluon_runtime.native.shortcuts import Shortcut
    from gluon_runtime.probes.repeats import Repeat

MOST_RECORDS = 4096  # of one function
_MOST_NEW_IN_A_ROW = 8


class _Launch(NamedTuple):
    executable: Any
    grid: tuple[int, ...]
    values: list[Any]
    slots: list[tuple[int, int, tuple[Any, ...]]]  # a value's position, its array, and the rest of a descriptor

    def filled(self, addresses: Sequence[Any]) -> list[Any]:
        values = self.values.copy()
        for position, number, rest in self.slots:
            values[position] = (addresses[number], *rest) if rest else addresses[number]
        return values


class _Record(NamedTuple):
    """A call that can be repeated. Its arrays are numbered: first the arguments, and then the new ones."""

    library: Library
    guards: list[Callable[[], bool]]  # whether the user's functions are unchanged
    stream: Callable[[], int]
    allocators: list[Callable[[], Any]]
    launches: list[_Launch]
    finish: Callable[..., Any]  # from the options, the arguments and the new arrays to the result
    probed: list[Repeat]  # the same launches, if the profiler or the sanitizer must see them

    def repeat(self, call: tuple[Any, ...], arrays: list[Any], addresses: list[int]) -> Any:
        fresh = [allocate() for allocate in self.allocators]
        addresses += map(self.library.address_of, fresh)
        stream = self.stream()
        for each in self.probed:
            each.run([*arrays, *fresh], addresses, stream)
        for launch in () if self.probed else self.launches:
            values = launch.filled(addresses)
            launch.executable.launcher((True,) * len(values))(launch.grid, stream, *values)
        return self.finish(*call, *fresh)

    def recipe(self, given: int) -> Recipe | None:
        """The same for the native launcher, whose value after the `given` addresses is the stream."""
        from gluon_runtime.native import recipes

        addresses = [*map(recipes.Value, range(given + 1 + len(self.allocators)))]
        stream = addresses.pop(given)
        launches = [
            recipes.Launch(launch.executable, (*launch.grid, 1, 1)[:3], stream, launch.filled(addresses))
            for launch in self.launches
        ]
        try:
            return recipes.write(launches, self.guards, self.stream, self.finish, self.allocators)
        except recipes.Unsupported:
            return None


class _Tape:
    """What one call does. It holds the call's arrays, so it is dropped once it has given its record."""

    def __init__(self) -> None:
        self.fresh: list[Any] = []
        self.launches: list[tuple[gluon.CompiledKernel, tuple[int, ...], tuple[Any, ...]]] = []

    def record(self, call: tuple[Any, ...], given: list[Any], result: Any) -> _Record | None:
        """None if the call cannot be repeated."""
        arrays, device, library = [*given, *self.fresh], gluon.device_of(given[0]), library_of(given[0])
        if device.kind != "cuda":  # code for AMD also depends on the size of each allocation
            return None
        if not all(library_of(x) is library and library.place(x) == device.name for x in arrays):
            return None
        numbers = {id(array): number for number, array in enumerate(arrays)}
        launches = [_raw_launch(device, numbers, *launch) for launch in self.launches]
        # An array from elsewhere was filled by its library, and one that no launch takes was used in some other way.
        taken = {number for launch in launches for _, number, _ in launch.slots}
        results = result if type(result) is tuple else (result,)
        if taken != {*numbers.values()} or any(x is not None and id(x) not in numbers for x in results):
            return None
        probed, launches = self._probed(device, launches), [launch for launch in launches if 0 not in launch.grid]
        guards = [compiled.is_current for compiled, _, _ in self.launches if compiled.is_current]
        allocators = [library.allocator(library.view(array)) for array in self.fresh]
        finish = _finisher((*call, *self.fresh), result)
        return _Record(library, guards, library.stream_getter(device.index), allocators, launches, finish, probed)

    def _probed(self, device: gluon.Device, launches: list[_Launch]) -> list[Repeat]:
        if not profiles.active and not any(compiled.program.probes for compiled, _, _ in self.launches):
            return []
        from gluon_runtime.probes.repeats import Repeat

        slots = ([(number, position) for position, number, _ in launch.slots] for launch in launches)
        return [Repeat(compiled, device, grid, args, own) for (compiled, grid, args), own in zip(self.launches, slots)]


def _raw_launch(device: gluon.Device, numbers: dict[int, int], compiled: Any, grid: Any, args: Any) -> _Launch:
    """An array that is not in `numbers` gets None."""
    values, slots = compiled._passed_values(args), []
    for position, param in enumerate(compiled.metadata.params):
        if param.kind != "scalar":
            array, rest, values[position] = values[position], (), None
            if param.kind == "descriptor":
                array, rest = array.base, ((*array.shape,), (*array.strides,), array.padding, *array.modes())
            slots.append((position, numbers.get(id(array)), rest))
    return _Launch(compiled._loaded_on(device), grid, values, slots)


def _finisher(objects: tuple[Any, ...], result: Any) -> Callable[..., Any]:
    """The function that picks such a result from such objects."""
    positions = {id(each): position for position, each in enumerate((*objects, None))}
    if type(result) is tuple and len(result) < 2:
        wanted = [positions[id(each)] for each in result]
        return lambda *objects: (*((*objects, None)[position] for position in wanted),)
    pick = itemgetter(*(positions[id(each)] for each in (result if type(result) is tuple else (result,))))
    return lambda *objects: pick((*objects, None))


_tape: ContextVar[_Tape | None] = ContextVar("gluon_tape", default=None)


def allocated(array: Any) -> Any:
    """Tells the recording, if there is one, of a new array."""
    if tape := _tape.get():
        tape.fresh.append(array)
    return array


def launch(kernel: gluon.JITFunction, grid: tuple[int, ...], *args: Any, **options: Any) -> gluon.CompiledKernel:
    """`kernel[grid](*args, **options)` with every argument given by position, where a recording sees it."""
    compiled = kernel[grid](*args, **options)
    if tape := _tape.get():
        tape.launches.append((compiled, grid, args))
    return compiled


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
    `arrays.describe` tells.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self._records: dict[Hashable, _Record | bool | None] = {}  # None if it cannot be, and False if not yet
        self._shortcut: Shortcut | None = None
        self._entry = self._in_python
        self._calls = self._last_new_call = self._new_in_a_row = 0
        enlist(self)

    def __call__(self, *call: Any) -> Any:
        self._calls += 1
        return self._entry(*call)

    def forget(self) -> None:
        self._records.clear()
        self._new_in_a_row = 0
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
        """Where each call has new shapes, recording only costs time, so a call must then come twice to be recorded."""
        self._new_in_a_row = self._new_in_a_row + 1 if self._calls == self._last_new_call + 1 else 1
        self._last_new_call = self._calls
        return self._new_in_a_row > _MOST_NEW_IN_A_ROW

    def _record(self, key: Hashable, call: tuple[Any, ...], arrays: list[Any]) -> Any:
        token = _tape.set(tape := _Tape())
        try:
            result = self.function(*call)
        finally:
            _tape.reset(token)
        record = tape.record(call, arrays, result)
        if not (record and self._teach_native(call, record, len(arrays))):
            self._records[key] = record
        return result

    def _teach_native(self, call: tuple[Any, ...], record: _Record, count: int) -> bool:
        if record.probed or not native.is_enabled():
            return False
        from gluon_runtime.native import shortcuts, structures

        if not (loaded := shortcuts.load()) or not (recipe := record.recipe(count)):
            return False
        if not self._shortcut:
            contexts = chosen_device, environment_choice, settings.changes
            self._shortcut = shortcuts.Shortcut(loaded, self._in_python, contexts)
            self._entry = self._shortcut.entry
        return self._shortcut.teach(call, {}, [structures.EXACT] * len(call), count, recipe)
