"""What a call of the library allocates and launches, in a form that can be repeated on other arrays."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from functools import partial
from operator import itemgetter
from typing import TYPE_CHECKING, Any, NamedTuple

import gluon
from gluon_runtime.arrays import Library, library_of
from gluon_runtime.probes import profiles

if TYPE_CHECKING:
    from gluon_runtime.native.structures import Recipe
    from gluon_runtime.probes.repeats import Repeat

current_tape: ContextVar[Tape | None] = ContextVar("gluon_tape", default=None)


class Launch(NamedTuple):
    executable: Any
    grid: tuple[int, ...]
    values: list[Any]
    slots: list[tuple[int, int, tuple[Any, ...]]]  # a value's position, its array, and the rest of a descriptor

    def filled(self, addresses: Sequence[Any]) -> list[Any]:
        values = self.values.copy()
        for position, number, rest in self.slots:
            values[position] = (addresses[number], *rest) if rest else addresses[number]
        return values


class Record(NamedTuple):
    """A call that can be repeated. Its arrays are numbered: first the arguments, and then the new ones."""

    device: gluon.Device
    library: Library
    guards: list[Callable[[], bool]]  # whether the user's functions are unchanged
    stream: Callable[[], int]
    allocators: list[Any]  # `Library.allocator`, as a `partial` with the shape and strides
    launches: list[Launch]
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

    def recipe(self, given: int, has_step: bool = False) -> Recipe | None:
        """The same for the native launcher, whose values after the `given` addresses are the step and the stream."""
        from gluon_runtime.native import recipes

        addresses = [*map(recipes.Value, range(given + has_step + 1 + len(self.allocators)))]
        stream = addresses[given + has_step]
        del addresses[given : given + has_step + 1]
        launches = [
            recipes.Launch(launch.executable, (*launch.grid, 1, 1)[:3], stream, launch.filled(addresses))
            for launch in self.launches
        ]
        try:
            return recipes.write(launches, self.guards, self.stream, self.finish, self.allocators)
        except recipes.Unsupported:
            return None


class Tape:
    """What one call does. It holds the call's arrays, so it is dropped once it has given its record.

    One that has a `rehearsed` tape launches nothing, and takes that one's compiled kernels for its own.
    """

    def __init__(self, rehearsed: Tape | None = None) -> None:
        self.rehearsed = rehearsed
        self.fresh: list[Any] = []
        self.requests: list[tuple[gluon.JITFunction, dict[str, Any]]] = []  # each launch's kernel and options
        self.launches: list[tuple[gluon.CompiledKernel, tuple[int, ...], tuple[Any, ...]]] = []

    def run(self, function: Callable[..., Any], call: tuple[Any, ...]) -> Any:
        token = current_tape.set(self)
        try:
            return function(*call)
        finally:
            current_tape.reset(token)

    def launch(self, kernel: Any, grid: tuple[int, ...], args: tuple[Any, ...], options: dict[str, Any]) -> Any:
        compiled = self.rehearsed.launches[len(self.launches)][0] if self.rehearsed else kernel[grid](*args, **options)
        self.launches.append((compiled, grid, args))
        self.requests.append((kernel, options))
        return compiled

    def record(self, call: tuple[Any, ...], given: list[Any], result: Any) -> Record | None:
        """None if the call cannot be repeated."""
        arrays, device, library = [*given, *self.fresh], gluon.device_of(given[0]), library_of(given[0])
        if device.kind != "cuda":  # code for AMD also depends on the size of each allocation
            return None
        if not all(library_of(x) is library and library.place(x) == device.name for x in arrays):
            return None
        numbers = {id(array): number for number, array in enumerate(arrays)}
        launches = [raw_launch(device, numbers, *launch) for launch in self.launches]
        # An array from elsewhere was filled by its library, and one that no launch takes was used in some other way.
        taken = {number for launch in launches for _, number, _ in launch.slots}
        results = result if type(result) is tuple else (result,)
        if taken != {*numbers.values()} or any(x is not None and id(x) not in numbers for x in results):
            return None
        probed, launches = self._probed(device, launches), [launch for launch in launches if 0 not in launch.grid]
        guards = [compiled.is_current for compiled, _, _ in self.launches if compiled.is_current]
        allocators = [partial(library.allocator(x), x.shape, x.strides) for x in map(library.view, self.fresh)]
        stream, finish = library.stream_getter(device.index), _finisher((*call, *self.fresh), result)
        return Record(device, library, guards, stream, allocators, launches, finish, probed)

    def _probed(self, device: gluon.Device, launches: list[Launch]) -> list[Repeat]:
        if not profiles.active and not any(compiled.program.probes for compiled, _, _ in self.launches):
            return []
        from gluon_runtime.probes.repeats import Repeat

        slots = ([(number, position) for position, number, _ in launch.slots] for launch in launches)
        return [Repeat(compiled, device, grid, args, own) for (compiled, grid, args), own in zip(self.launches, slots)]


def raw_launch(device: gluon.Device, numbers: dict[int, int], compiled: Any, grid: Any, args: Any) -> Launch:
    """An array that is not in `numbers` gets None."""
    values, slots = compiled._passed_values(args), []
    for position, param in enumerate(compiled.metadata.params):
        if param.kind != "scalar":
            array, rest, values[position] = values[position], (), None
            if param.kind == "descriptor":
                array, rest = array.base, ((*array.shape,), (*array.strides,), array.padding, *array.modes())
            slots.append((position, numbers.get(id(array)), rest))
    return Launch(compiled._loaded_on(device), grid, values, slots)


def _finisher(objects: tuple[Any, ...], result: Any) -> Callable[..., Any]:
    """The function that picks such a result from such objects."""
    positions = {id(each): position for position, each in enumerate((*objects, None))}
    if type(result) is tuple and len(result) < 2:
        wanted = [positions[id(each)] for each in result]
        return lambda *objects: (*((*objects, None)[position] for position in wanted),)
    pick = itemgetter(*(positions[id(each)] for each in (result if type(result) is tuple else (result,))))
    return lambda *objects: pick((*objects, None))
