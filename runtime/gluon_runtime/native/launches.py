"""Teaches the native launcher a call of `kernel[grid](...)`."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from gluon_runtime.arrays import Library, library_of
from gluon_runtime.descriptor import TensorDescriptor
from gluon_runtime.dispatch import Call, Leaf, Plan, Unpacked
from gluon_runtime.native import readers, recipes, structures
from gluon_runtime.native.recipes import Unsupported, Value
from gluon_runtime.native.shortcuts import Shortcut
from gluon_runtime.operands import stream_handle, unwrap

if TYPE_CHECKING:
    from gluon_runtime.devices import Executable


class _Walk:
    """Goes through the arguments in the launcher's order, and finds which of its values are the kernel's."""

    def __init__(self) -> None:
        self.count = 0
        self.libraries: set[Library | None] = set()

    def take(self, is_float: bool = False) -> Value:
        self.count += 1
        return Value(self.count - 1, is_float)

    def given(self, value: Any, plan: Plan) -> list[Any]:
        if plan is None:
            return []
        if isinstance(plan, list):
            return [each for pair in zip(value, plan) for each in self.given(*pair)]
        if isinstance(plan, Unpacked) or plan.divisibility not in (1, structures.DIVISIBILITY):
            raise Unsupported
        leaf = self._leaf(value)
        return [leaf] if plan.passed else []

    def _leaf(self, value: Any) -> Any:
        if value is None:  # a null pointer
            return 0
        if type(value) in (int, float, bool):
            return self.take(type(value) is float)
        code = readers.kind_of(value).code
        if code == structures.DESCRIPTOR:
            address, shape, strides = self._leaf(value.base), *([self.take() for _ in value.shape] for _ in range(2))
            return address, shape, strides, value.padding, *value.modes()
        if code != structures.ARRAY:
            raise Unsupported
        self.libraries.add(library_of(value))
        return self.take()


def _default(value: Any, plan: Plan) -> list[Any]:
    """A default is never read again, so it must be unable to change."""
    if not readers.is_immutable(unwrap(value)) or library_of(value) or isinstance(value, TensorDescriptor):
        raise Unsupported
    if isinstance(plan, list):
        return [each for pair in zip(value, plan) for each in _default(*pair)]
    return [0 if value is None else value] if isinstance(plan, Leaf) and plan.passed else []


def _stream(call: Call, library: Any, index: int) -> Callable[..., int]:
    current = library.stream_getter(index)
    if "stream" in call.values or "stream" not in call.kwargs:
        return current
    return (lambda _: current()) if call.kwargs["stream"] is None else stream_handle


def teach(
    shortcut: Shortcut,
    call: Call,
    index: int,
    executable: Executable,
    result: Any,
    is_current: Callable[[], bool] | None,
) -> bool:
    """As `Shortcut.teach`, for a launch on the GPU `index`."""
    given, walk = dict(zip(call.positional, call.args)) | call.kwargs, _Walk()
    defaults = {name: value for name, value in call.values.items() if name not in given}
    try:
        found = {name: walk.given(value, call.plans.get(name)) for name, value in given.items()}
        found |= {name: _default(value, call.plans[name]) for name, value in defaults.items()}
        if len(walk.libraries) != 1:
            return False
        count, values = walk.count, [value for name in call.values for value in found[name]]
        launch = recipes.Launch(executable, [walk.take() for _ in range(3)], walk.take(), values)
        recipe = recipes.write([launch], [is_current], _stream(call, walk.libraries.pop(), index), (result,))
    except Unsupported:
        return False
    modes = [structures.GRID, *(_mode(call, name) for name in given)]
    return shortcut.teach(
        ((), *call.args), call.kwargs, modes, count, recipe._replace(names=(*given,), defaults=defaults)
    )


def _mode(call: Call, name: str) -> int:
    if name == "stream" and name not in call.values:
        return structures.STREAM
    return structures.EXACT if call.plans.get(name) is None else structures.SPECIALIZED
