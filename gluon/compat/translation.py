"""Our counterparts of what a kernel reads or a launch is given: Triton's objects, and builtins written for it."""

from __future__ import annotations

import functools
import sys
from types import FunctionType, MethodType, ModuleType
from typing import Any

import gluon
import gluon.language as gl
from gluon.compat import names, pointers, semantic
from gluon.compat.redefining import definition_of, redefine
from gluon.language.constants import translators
from gluon_runtime import TensorDescriptor

originals: dict[type, type] = {}  # the class that the user wrote, by the aggregate that Triton made of it


def enable() -> None:
    if translate not in translators:
        translators.append(translate)


def translate(value: Any) -> Any:
    kind = type(value)
    if kind is ModuleType:
        return (value.__name__.startswith("triton") and names.module_for(value.__name__)) or value
    if kind in (tuple, list):
        items = [translate(item) for item in value]
        return value if all(new is old for new, old in zip(items, value)) else kind(items)
    if kind in (FunctionType, MethodType) or isinstance(value, type):
        return _translate_callable(value)
    if kind.__module__.startswith(("triton.", "gluon.compat.")):
        return _translate_instance(value, kind.__name__)
    if hasattr(kind, "data_ptr") and not hasattr(kind, "__dlpack__") and hasattr(value, "dtype"):
        return pointers.array_at(value.data_ptr(), value.dtype)
    if isinstance(value, gluon.CompilationError) and (errors := sys.modules.get("triton.compiler.errors")):
        return value if isinstance(value, errors.CompilationError) else _error_of_both(value)
    return value


def _translate_callable(value: Any) -> Any:
    if isinstance(value, MethodType):
        function = translate(value.__func__)
        return value if function is value.__func__ else MethodType(function, value.__self__)
    if value in originals:
        return _translate_aggregate(value)
    if _is_tritons(value):
        return _counterpart(value, value if isinstance(value, type) else None)
    return semantic.adapted(value) if isinstance(value, FunctionType) and semantic.is_builtin(value) else value


def _is_tritons(value: Any) -> bool:
    return str(value.__module__).partition(".")[0] == "triton"


def _translate_instance(value: Any, kind: str) -> Any:
    if kind == "constexpr":
        return gl.constexpr(translate(value.value))
    if kind == "dtype":
        return gl.dtype(value.name)
    if kind == "pointer_type":
        return gl.pointer_type(translate(value.element_ty), value.address_space, value.const)
    if kind == "MockTensor":
        return (
            gluon.device("emu").empty(0, translate(value.dtype)).dtype.type
        )  # NumPy's, which `warmup` takes for an array
    if kind == "TensorDescriptor" and not hasattr(value, "layout"):
        return TensorDescriptor(value.base, value.shape, value.strides, value.block_shape, None, value.padding)
    if kind == "PROPAGATE_NAN":
        return gl.PropagateNan[value.name]
    if kind in ("JITFunction", "InterpretedFunction", "ConstexprFunction"):
        return _translate_function(value.fn, kind == "ConstexprFunction", bool(getattr(value, "noinline", False)))
    return value


def _error_of_both(error: gluon.CompilationError) -> gluon.CompilationError:
    """A copy that handlers of Triton's errors catch too."""
    ours: Any = type(error)
    both = _class_of_both(ours)
    copy = both.__new__(both, *error.args)
    vars(copy).update(vars(error))
    copy.__cause__ = error.__cause__
    return copy.with_traceback(error.__traceback__)


@functools.cache
def _class_of_both(ours: type) -> Any:
    triton = sys.modules["triton"]
    members = {
        "__module__": "gluon",
        "__reduce__": lambda self: (ours, self.args, vars(self)),
        "error_message": property(lambda self: self.cause),
    }
    bases = ours, triton.compiler.errors.CompileTimeAssertionFailure, triton.OutOfResources
    return type(ours.__name__, bases, members)


@functools.cache
def _translate_aggregate(made: type) -> Any:
    return gluon.aggregate(originals[made])


@functools.cache
def _translate_function(fn: Any, is_constexpr: bool, noinline: bool) -> Any:
    if _is_tritons(fn) and not fn.__module__.startswith("triton.tools."):  # it is written against Triton's internals
        return _counterpart(fn, None)
    if not is_constexpr:
        return gluon.jit(fn, noinline=noinline)
    if "isinstance" in fn.__code__.co_names and (definition := definition_of(fn)):
        fn = redefine(fn, definition, fn.__code__.co_filename, isinstance=_is_instance_of_either)
    return gluon.constexpr_function(fn)


def _is_instance_of_either(value: Any, classes: Any) -> bool:
    """A constexpr function runs as plain Python, so it sees Triton's classes, but is given our values."""
    return isinstance(value, (classes, translate(classes)))


def _counterpart(value: Any, default: Any) -> Any:
    name = "PropagateNan" if value.__name__ == "PROPAGATE_NAN" else value.__name__
    home = names.module_for(value.__module__) or names.module_for("triton.language")
    if (found := getattr(home, name, default)) is None:
        raise gluon.CompilationError(f"Triton's {value.__module__}.{name} has no counterpart in Gluon")
    return found
