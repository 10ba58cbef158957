"""Living beside a real Triton, whose own kernels must go on working.

Its decorators and queries are wrapped, so that they serve our kernels too. Its language is left alone: the front end
asks `translate` for our counterpart of each object that a kernel reads.
"""

from __future__ import annotations

import functools
import importlib
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import gluon
import gluon.language as gl
from gluon.compat import driver
from gluon.compat.names import STAND_INS
from gluon.core.dtypes import DType, PointerType
from gluon.language.aggregates import Aggregate
from gluon.language.constants import translators
from gluon.tuning import Wrapper


def adapt(triton: Any) -> None:
    translators.append(translate)
    triton.autotune = _for_both(triton.autotune, gluon.autotune)
    triton.heuristics = _for_both(triton.heuristics, gluon.heuristics)
    core = triton.language.core
    if hasattr(core, "_aggregate"):
        core._aggregate = _aggregate_for_both(core._aggregate)
    triton.runtime.driver = _DriverChoice(triton.runtime.driver)
    triton.testing.do_bench = _bench_for_both(triton.testing.do_bench)


def _for_both(theirs: Callable[..., Any], ours: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(theirs)
    def make_decorator(*args: Any, **kwargs: Any) -> Callable[[Any], Any]:
        return lambda fn: (ours if isinstance(fn, gluon.JITFunction | Wrapper) else theirs)(*args, **kwargs)(fn)

    return make_decorator


def _is_ours(value: Any) -> bool:
    owner = value if isinstance(value, type) else type(value)
    return owner.__module__.partition(".")[0] == "gluon" or issubclass(owner, Aggregate)


def _aggregate_for_both(theirs: Callable[[type], Any]) -> Callable[[type], Any]:
    """A class is Gluon's if anything in it is, or if it has no Triton method and its module uses Gluon."""

    @functools.wraps(theirs)
    def aggregate(cls: type) -> Any:
        members = [getattr(member, "__func__", member) for member in vars(cls).values()]
        members += getattr(cls, "__annotations__", {}).values()
        has_triton_code = any(type(member).__name__ == "JITFunction" for member in members)
        names = vars(sys.modules.get(cls.__module__, sys)).values()
        if any(map(_is_ours, members)) or (not has_triton_code and any(name is gl or name is gluon for name in names)):
            return gluon.aggregate(cls)
        return theirs(cls)

    return aggregate


def _speaks_for_emulator() -> bool:
    """Whether the caller's caller is outside Triton and torch, and launches would go to the emulator."""
    package = sys._getframe(2).f_globals.get("__name__", "").partition(".")[0]
    return package not in ("triton", "torch") and gluon.device_of().kind == "emu"


class _DriverChoice:
    def __init__(self, theirs: Any) -> None:
        self._theirs = theirs

    @property
    def active(self) -> Any:
        return driver.active if _speaks_for_emulator() else self._theirs.active

    def __getattr__(self, name: str) -> Any:
        return getattr(self._theirs, name)


def _bench_for_both(theirs: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(theirs)
    def do_bench(*args: Any, **kwargs: Any) -> Any:
        ours = _speaks_for_emulator() or "torch" not in sys.modules
        return (gluon.testing.do_bench if ours else theirs)(*args, **kwargs)

    return do_bench


def translate(value: Any) -> Any:
    """Our counterpart of a module, dtype, constexpr, builtin or `@triton.jit` function of Triton."""
    if isinstance(value, ModuleType):
        return STAND_INS[value.__name__]() if value.__name__ in STAND_INS else value
    if type(value) in (tuple, list):
        items = [translate(item) for item in value]
        return value if all(new is old for new, old in zip(items, value)) else type(value)(items)
    kind = type(value)
    if kind.__module__.startswith("triton."):
        return _translate_instance(value, kind.__name__)
    if isinstance(module := getattr(value, "__module__", None), str) and module.startswith("triton"):
        return _counterpart(module, value.__name__, value)
    return value


def _translate_instance(value: Any, kind: str) -> Any:
    if kind == "constexpr":
        return gl.constexpr(translate(value.value))
    if kind == "dtype":
        return DType(value.name)
    if kind == "pointer_type":
        return PointerType(translate(value.element_ty), value.address_space, value.const)
    if kind == "PROPAGATE_NAN":
        return gl.PropagateNan[value.name]
    if kind in ("JITFunction", "ConstexprFunction"):
        return _translate_function(value.fn, kind)
    return value


@functools.cache
def _translate_function(fn: Any, kind: str) -> Any:
    if fn.__module__.partition(".")[0] == "triton":  # its library is written against its own internals
        return _counterpart(fn.__module__, fn.__name__, None)
    return gluon.jit(fn) if kind == "JITFunction" else gluon.constexpr_function(fn)


def _counterpart(module: str, name: str, default: Any) -> Any:
    name = "PropagateNan" if name == "PROPAGATE_NAN" else name
    home = STAND_INS[module]() if module in STAND_INS else importlib.import_module("gluon.compat.tl")
    if (found := getattr(home, name, default)) is None:
        raise gluon.CompilationError(f"Triton's {module}.{name} has no counterpart in Gluon")
    return found
