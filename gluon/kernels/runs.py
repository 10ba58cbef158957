"""Plans the coming steps of a loop whose lengths grow, so that one recipe serves many of them.

Two recent calls that differ by a few tokens give a line. The function is then run once more, without launching, on
`Length`s along that line. If it does anything with one that cannot be followed, the steps are recorded one by one.
"""

from __future__ import annotations

import math
from array import array
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from gluon.kernels.lengths import Length, Run, Sketch, length
from gluon.kernels.records import Launch, Record, Tape, raw_launch
from gluon_runtime.arrays import library_of
from gluon_runtime.kernel import Fixed, spell
from gluon_runtime.native import structures
from gluon_runtime.native.recipes import Value
from gluon_runtime.native.shortcuts import Shortcut

_RECENT_CALLS = 8  # a step of a model calls a function with several kinds of shapes
_MOST_TOKENS = 8  # by which a step may grow
_SHORTEST_RUN, _MOST_LINES = 4, 256


class _Sample(NamedTuple):
    words: Sequence[int]  # of the native launcher's key, without the hash
    numbers: list[int]
    run: Run  # the steps that were planned from it


class _Differs(Exception):
    """The planned call is not the one that was recorded."""


def _mapped(value: Any, change: Callable[[int], Any]) -> Any:
    """With every integer changed, and with a `Sketch` for each array."""
    if type(value) is int:
        return change(value)
    if isinstance(value, tuple):
        return tuple.__new__(type(value), [item if item is None else _mapped(item, change) for item in value])
    if library := library_of(value):
        address, dtype, shape, strides = library.glance(value)
        sizes = (*map(change, shape),), (*map(change, strides),)
        return Sketch(address % 16 - 16, dtype, *sizes, library.place(value))
    return value


def _slopes(now: Sequence[int], before: Sequence[int]) -> tuple[tuple[int, ...], int]:
    """The change of each number in one step, and the steps between the two."""
    changes = [a - b for a, b in zip(now, before)]
    steps = math.gcd(*changes) or 1
    return (*(change // steps for change in changes),), steps


def _line(now: _Sample, before: _Sample) -> tuple[tuple[int, ...], tuple[int, ...]] | None:
    """The slopes of the numbers and of the key's words, if one call follows the other in a loop."""
    if (len(now.words), len(now.numbers)) != (len(before.words), len(before.numbers)):
        return None
    slopes, steps = _slopes(now.numbers, before.numbers)
    if 1 not in slopes or min(slopes) < 0 or steps > before.run.last + _MOST_TOKENS:
        return None
    word_slopes, word_steps = _slopes(now.words, before.words)
    is_all = steps == word_steps and sorted(filter(None, slopes)) == sorted(filter(None, word_slopes))
    return (slopes, word_slopes) if is_all else None


class Runs:
    """The loops in which one function is called."""

    def __init__(self) -> None:
        self._recent: deque[_Sample] = deque(maxlen=_RECENT_CALLS)
        self._misses: dict[tuple[int, ...], int] = {}  # by slopes, the calls since they last gave a long run

    def extend(self, shortcut: Shortcut, function: Any, call: tuple[Any, ...], tape: Tape, record: Record) -> None:
        """Teaches the steps around a call that has just been recorded, if it seems to be one of a loop."""
        if not (key := shortcut.key_of(call, {}, array("q", [structures.EXACT] * len(call)).tobytes())):
            return
        sample = _Sample(array("q", key[:-8]), [], Run(0, 0))
        _mapped(call, sample.numbers.append)
        line = next(filter(None, (_line(sample, before) for before in [*self._recent])), None)
        if line and self._is_due(line[0]):
            try:
                recipe = _plan(function, call, iter(line[0]), run := Run(), tape, record)
            except Exception:  # the call itself has succeeded, so all that has failed is following its lengths
                recipe = None
            if recipe:
                shortcut.teach_run(len(call), key, line[1], (run.first, run.last), recipe)
                sample = sample._replace(run=run)
            if sample.run.last >= _SHORTEST_RUN:
                self._misses[line[0]] = 0
        self._recent.appendleft(sample)

    def _is_due(self, slopes: tuple[int, ...]) -> bool:
        """Planning takes as long as recording, so a line that yields nothing is tried ever more rarely."""
        if len(self._misses) >= _MOST_LINES:
            self._misses.clear()
        misses = self._misses[slopes] = self._misses.get(slopes, 0) + 1
        return misses.bit_count() == 1


def _plan(function: Any, call: tuple[Any, ...], slopes: Any, run: Run, real: Tape, record: Record) -> Any:
    """The recipe for the steps that remain in `run`. Libraries treat an empty array apart, so no length may be 0."""

    def positive(size: Any) -> Any:
        if type(size) is Length and not 0 < size < 1 << 62:
            raise _Differs
        return size

    call = _mapped(call, lambda value: positive(length(value, next(slopes), run)))
    tape = Tape(rehearsed=real)
    tape.run(function, call)
    if tape.requests != real.requests or len(tape.fresh) != len(real.fresh):
        raise _Differs
    given = [each for each in call if type(each) is Sketch]
    numbers = {id(each): number for number, each in enumerate((*given, *tape.fresh))}
    raw = [raw_launch(record.device, numbers, *launch) for launch in tape.launches]
    if [_numbers_of(_changed(launch, _at_start)) for launch in raw] != [*map(_numbers_of, record.launches)]:
        raise _Differs
    for compiled, _, args in tape.launches:
        _keep_to_kernel(compiled, args)
    launches = [_changed(launch, partial(_as_value, len(given))) for launch in raw]
    sizes = [((*map(positive, each.shape),), each.strides) for each in tape.fresh]
    allocators = [_allocator(allocate.func, *size) for allocate, size in zip(record.allocators, sizes)]
    return record._replace(launches=launches, allocators=allocators).recipe(len(given), has_step=True)


def _as_value(index: int, size: Any) -> Any:
    return Value(index, False, size.slope, size.value) if type(size) is Length else size


def _at_start(size: Any) -> Any:
    return size.value if type(size) is Length else size


def _changed(launch: Launch, change: Callable[[Any], Any]) -> Launch:
    slots = [
        (position, number, rest and ((*map(change, rest[0]),), (*map(change, rest[1]),), *rest[2:]))
        for position, number, rest in launch.slots
    ]
    return Launch(launch.executable, (*map(change, launch.grid),), [*map(change, launch.values)], slots)


def _numbers_of(launch: Launch) -> tuple[Any, ...]:
    return (*launch.grid,), launch.values, [rest for _, _, rest in launch.slots]


def _keep_to_kernel(compiled: Any, args: Any) -> None:
    """Shortens the run to the steps for which the kernel that was compiled is right."""
    if not _has_constants((*(parameter.binding for parameter in compiled.signature),), args):
        raise _Differs
    for param, value in zip(compiled.metadata.params, compiled._passed_values(args)):
        if type(value) is Length and value % param.divisibility:
            raise _Differs
        if param.tile and (*value.block_shape,) != param.tile.block_shape:
            raise _Differs


def _has_constants(binding: Any, value: Any) -> bool:
    if isinstance(binding, tuple):
        return len(binding) == len(value) and all(map(_has_constants, binding, value))
    return not isinstance(binding, Fixed) or binding.text == ("None" if value is None else spell(value))


def _allocator(allocate: Any, shape: tuple[Any, ...], strides: tuple[Any, ...]) -> Callable[[int], Any]:
    if Length not in map(type, shape):
        return lambda step: allocate(shape, strides)
    lines = [[(x.value, x.slope) if type(x) is Length else (x, 0) for x in sizes] for sizes in (shape, strides)]
    return lambda step: allocate(*[(*[value + slope * step for value, slope in line],) for line in lines])
