"""Names from outside a function, and the record of which ones shaped the code."""

from __future__ import annotations

import builtins
import enum
import sys
from collections.abc import Callable, Iterator, Mapping
from types import CodeType, FunctionType, ModuleType
from typing import Any

from gluon import language
from gluon.core.dtypes import DType
from gluon.core.errors import CompilationError
from gluon.language.constants import constexpr, means_constexpr, translated, unwrap
from gluon.language.values import base_value, tensor
from gluon.layouts import Layout

MISSING = object()


class Cells(Mapping[str, Any]):
    """A live view of the variables that a function captured."""

    def __init__(self, fn: Any) -> None:
        self.cells = dict(zip(fn.__code__.co_freevars, fn.__closure__ or ()))

    def __getitem__(self, name: str) -> Any:
        try:
            return self.cells[name].cell_contents
        except ValueError:
            raise KeyError(name) from None

    def __iter__(self) -> Iterator[str]:
        return iter(self.cells)

    def __len__(self) -> int:
        return len(self.cells)


class Contents(Mapping[str, Any]):
    """Tells whether a list, a dict or a set still holds what it did, under the key "unchanged"."""

    def __init__(self, container: Any) -> None:
        self.live, self.copy = container, container.copy()

    def __getitem__(self, name: str) -> bool:
        if name != "unchanged":
            raise KeyError(name)
        try:
            return bool(self.live == self.copy)
        except (ValueError, RuntimeError):  # an array took another's place
            return False

    def __iter__(self) -> Iterator[str]:
        return iter(["unchanged"])

    def __len__(self) -> int:
        return 1


def is_library(module: str | None) -> bool:
    """Whether a module is ours or Python's, and so never changes under a running program."""
    root = (module or "").partition(".")[0]
    return root in ("gluon", "gluon_runtime") or root in sys.stdlib_module_names


def _any_run_time(values: tuple[Any, ...]) -> Any:
    items = values[0] if len(values) == 1 and isinstance(values[0], tuple) else values
    return items if any(isinstance(item, tensor) for item in items) else None


def _extremum(python: Callable[..., Any], pairwise: Callable[..., Any]) -> Callable[..., Any]:
    def function(*values: Any, **options: Any) -> Any:
        if len(values) == 1 and isinstance(values[0], tensor):
            name = python.__name__
            raise CompilationError(
                f"Python's {name} compares its arguments", f"reduce a tensor with gl.{name}(x, axis)"
            )
        items = _any_run_time(values)
        if items is None:
            return python(*values, **options)
        result = items[0]
        for item in items[1:]:
            result = pairwise(result, item, **options)
        return result

    return function


def _isinstance(value: Any, kinds: Any) -> bool:
    if isinstance(kinds, tuple):
        return any(_isinstance(value, kind) for kind in kinds)
    if kinds is constexpr:
        return not isinstance(value, (base_value, tuple))
    return isinstance(value, tuple if kinds in (list, language.tuple) else kinds)


_AS_IN_PYTHON = """abs all any bool divmod enumerate float getattr hasattr int len list pow reversed round slice sorted
str sum tuple type zip"""
PYTHON_BUILTINS: dict[str, Any] = {name: getattr(builtins, name) for name in _AS_IN_PYTHON.split()} | {
    "isinstance": _isinstance,
    "max": _extremum(max, language.maximum),
    "min": _extremum(min, language.minimum),
    "print": language.device_print,
    "range": language.range,
}


def _needs_no_marker(value: Any) -> bool:
    if isinstance(value, (list, tuple)):
        return all(_needs_no_marker(translated(item)) for item in value)
    return (
        value is None or callable(value) or isinstance(value, (ModuleType, DType, Layout, str, enum.Enum, base_value))
    )


class Outside:
    """Looks up globals, captured variables and attributes, and remembers each one that could change."""

    def __init__(self) -> None:
        self._read: dict[tuple[int, str], tuple[Mapping[str, Any], str, Any]] = {}
        self._watched: set[Any] = set()
        self._cells: dict[Any, Cells] = {}
        self._containers: dict[int, Any] = {}

    @property
    def read(self) -> list[tuple[Mapping[str, Any], str, Any]]:
        return [*self._read.values(), *((Contents(each), "unchanged", True) for each in self._containers.values())]

    def _note(self, owner: Any, namespace: Mapping[str, Any], name: str) -> Any:
        value = namespace.get(name, MISSING)
        if value is not MISSING and not (isinstance(value, ModuleType) and is_library(value.__name__)):
            self._read[id(owner), name] = namespace, name, value
            self._note_contents(value)
        return value

    def _note_contents(self, value: Any) -> None:
        value = value.value if type(value) is constexpr else value
        if type(value) in (list, dict, set) and id(value) not in self._containers:
            self._containers[id(value)] = value
            for item in value.values() if type(value) is dict else value:
                self._note_contents(item)

    def _captured(self, fn: Any, name: str) -> Any:
        cells = self._cells.get(fn) or self._cells.setdefault(fn, Cells(fn))
        return self._note(cells, cells, name)

    def lookup(self, fn: FunctionType, name: str) -> Any:
        """The value of a name that is not local to `fn`, or MISSING."""
        if name in fn.__code__.co_freevars:
            return unwrap(self._captured(fn, name))
        value = self._note(fn.__globals__, fn.__globals__, name)
        if value is MISSING:
            if name not in PYTHON_BUILTINS and hasattr(builtins, name):
                raise CompilationError(
                    f"Python's `{name}` is not supported in a kernel", "call it inside a @gluon.constexpr_function"
                )
            return PYTHON_BUILTINS.get(name, MISSING)
        value = translated(value)
        if not _needs_no_marker(value) and not means_constexpr(fn.__globals__.get("__annotations__", {}).get(name)):
            raise CompilationError(
                f"the global variable `{name}` is a plain {type(value).__name__}: kernels read only constexpr globals",
                f"define it as `{name} = gl.constexpr(...)`, or pass it as an argument",
            )
        return unwrap(value)

    def note_attribute(self, owner: Any, name: str) -> None:
        """Records where `owner.name` comes from, unless it cannot change."""
        if isinstance(owner, ModuleType):
            if not is_library(owner.__name__):
                self._note(vars(owner), vars(owner), name)
            return
        cls = owner if isinstance(owner, type) else type(owner)
        if name in getattr(owner, "__dict__", ()) and cls is not owner:
            if not isinstance(owner, (base_value, Layout, DType, enum.Enum)) and not cls.__module__.startswith(
                "gluon."
            ):
                self._note(owner, vars(owner), name)
        elif not is_library(cls.__module__) and not isinstance(owner, tuple):
            if home := next((base for base in cls.__mro__ if name in vars(base)), None):
                self.watch(getattr(self._note(home, vars(home), name), "fget", None))

    def watch(self, fn: Any) -> None:
        """Python runs `fn` unseen, so this records every outside name that its code mentions."""
        fn = getattr(fn, "__wrapped__", fn)
        if not isinstance(fn, FunctionType) or fn in self._watched or is_library(fn.__module__):
            return
        self._watched.add(fn)
        names = set(_names(fn.__code__))
        values = [self._note(fn.__globals__, fn.__globals__, name) for name in sorted(names)]
        values += [self._captured(fn, name) for name in fn.__code__.co_freevars]
        seen: set[int] = set()
        while values:
            value = values.pop()
            if id(value) in seen or _is_installed(value):
                continue
            seen.add(id(value))
            self.watch(value)
            for name in sorted(names & getattr(value, "__dict__", {}).keys()):
                self.note_attribute(value, name)
                values.append(vars(value)[name])


def _is_installed(value: Any) -> bool:
    """Whether this is a module that the user does not edit, such as NumPy."""
    return isinstance(value, ModuleType) and (is_library(value.__name__) or value.__name__ in ("numpy", "torch"))


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _names(inner)
