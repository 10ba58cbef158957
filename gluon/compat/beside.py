"""Living beside a real Triton, whose own kernels must go on working.

Its decorators and queries are wrapped, so that they serve our kernels too. Its language is left alone: the front end
translates each of its objects that a kernel reads.
"""

from __future__ import annotations

import importlib
import operator
import sys
from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from types import ModuleType
from typing import Any

import gluon
import gluon.language as gl
from gluon.compat import ahead, plain, translation
from gluon.compat.modules import autotuner, driver, target_info, testing, wrappers
from gluon.compat.patching import assign, wrap
from gluon.compat.translation import translate
from gluon.language.context import active

Call = Callable[..., Any]
_in_own_launch = ContextVar("triton_launch", default=False)  # of one of Triton's own kernels


def adapt(triton: Any) -> None:
    translation.enable()
    for module in (triton, triton.runtime, triton.runtime.autotuner):
        wrap(module, "autotune", partial(autotuner.for_either, autotuner.our_autotune))
        wrap(module, "heuristics", partial(autotuner.for_either, gluon.heuristics))
    wrap(triton.runtime.Autotuner, "check_disk_cache", _check_disk_cache)
    _adapt_language(triton)
    wrappers.accept(triton.TensorWrapper)
    drivers: Any = type(triton.runtime.driver)
    if isinstance(theirs := vars(drivers).get("active"), property):
        drivers.active = property(lambda self: driver.active if _answers_are_ours() else theirs.__get__(self))
    wrap(triton.JITFunction, "run", _own_launch)
    wrap(triton, "compile", _compile)
    triton.compiler.compile = triton.compile
    for name in ("do_bench", "do_bench_cudagraph", "do_bench_proton", "do_bench_cudagraph_proton", "cublas"):
        wrap(triton.testing, name, partial(_measure, getattr(testing, name)))
    _complete(triton.testing, testing)
    _complete(triton.language.target_info, target_info)
    _adapt_libraries(triton._C.libtriton)


def _adapt_language(triton: Any) -> None:
    core = triton.language.core
    wrap(core, "_aggregate", _aggregate)
    triton.aggregate = getattr(core, "_aggregate", gluon.aggregate)
    wrap(core.dtype, "__eq__ __ne__", _compare_dtypes)
    wrap(core.pointer_type, "__eq__", _compare_dtypes)
    core.constexpr.__constexpr__ = lambda self: translate(self.value)


def _adapt_libraries(libtriton: Any) -> None:
    """Tests compare with the vendor's BLAS, which needs a GPU."""
    for vendor, library, name in (("nvidia", "cublas", "CublasLt"), ("amd", "hipblas", "HipblasLt")):
        module = getattr(getattr(libtriton, vendor, None), library, None)
        assign(module, name, partial(_open_library, getattr(module, name, None)))


def _open_library(theirs: Any, workspace: Any) -> Any:
    is_emulated = gluon.device_of().kind == "emu"
    return (importlib.import_module("gluon.compat.modules.blas").CublasLt if is_emulated else theirs)(workspace)


def _complete(theirs: ModuleType, ours: ModuleType) -> None:
    """Adds the names of later releases."""
    for name in ours.__all__:
        vars(theirs).setdefault(name, getattr(ours, name))


def adapt_test_helpers(theirs: ModuleType) -> None:
    """Some releases look for a GPU without asking the active driver."""
    ours = importlib.import_module("gluon.compat.modules.internal_testing")
    _complete(theirs, ours)
    if gluon.device_of().kind == "emu":
        vars(theirs).update({name: getattr(ours, name) for name in ours.ABOUT_THE_CHIP})


def adapt_mxfp(theirs: ModuleType) -> None:
    _complete(theirs, importlib.import_module("gluon.compat.modules.mxfp"))


def _compare_dtypes(theirs: Call, dtype: Any, other: Any) -> Any:
    """Hosts and constexpr functions see both kinds of dtype as they are, and `tl.float16 == gl.float16` must hold."""
    if isinstance(other, gl.dtype):
        return getattr(operator, theirs.__name__)(translate(dtype), other)
    return theirs(dtype, other)


def _is_ours(value: Any) -> bool:
    owner = value if isinstance(value, type) else type(value)
    return owner.__module__.partition(".")[0] == "gluon" or issubclass(owner, gl.base_value)


def _aggregate(theirs: Call, cls: type) -> Any:
    """A class is Gluon's if anything in it is, or if it has no Triton method and its module uses Gluon.

    Any other is Triton's, and is translated if one of our kernels reads it.
    """
    members = [getattr(member, "__func__", member) for member in vars(cls).values()]
    members += [*getattr(cls, "__annotations__", {}).values(), *cls.__bases__]
    has_triton_code = any(
        type(member).__module__ == "triton.runtime.jit" and hasattr(member, "run") for member in members
    )
    modules = [each for each in vars(sys.modules.get(cls.__module__, sys)).values() if isinstance(each, ModuleType)]
    uses_gluon = any(module.__name__ in ("gluon", "gluon.language") for module in modules)
    if any(map(_is_ours, members)) or (uses_gluon and not has_triton_code):
        return gluon.aggregate(cls)
    translation.originals[made := theirs(cls)] = cls
    return made


def _compile(theirs: Call, src: Any, *args: Any, **kwargs: Any) -> Any:
    is_ours = isinstance(getattr(src, "fn", None), gluon.JITFunction)
    return (ahead.compile if is_ours else theirs)(src, *args, **kwargs)


def _check_disk_cache(theirs: Call, tuner: Any, key: Any, configs: Any, search: Callable[[], None]) -> bool:
    """Triton can store its tuner's results only for a kernel of its own."""
    if not isinstance(autotuner.kernel_of(tuner), gluon.JITFunction):
        return theirs(tuner, key, configs, search)
    search()
    return False


def _own_launch(run: Call, kernel: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Triton's own kernels come to us on the emulator, or if the user asks. Otherwise they get Triton's own driver."""
    if plain.replaces_triton() or gluon.device_of().kind == "emu":
        return plain.run_in_place_of(kernel, *args, **kwargs)
    token = _in_own_launch.set(True)
    try:
        _require_driver(kernel)
        return run(kernel, *args, **kwargs)
    finally:
        _in_own_launch.reset(token)


def _require_driver(kernel: Any) -> None:
    try:
        _ = sys.modules["triton"].runtime.driver.active
    except Exception as error:  # each back end fails in its own way
        raise gluon.LaunchError(
            f"{kernel.__name__} has @triton.jit, so Triton itself launches it, and Triton finds no GPU. "
            "With `gluon run --replace-triton` or install(replace_triton=True), Gluon compiles and launches it"
        ) from error


def _answers_are_ours() -> bool:
    """Whether one of our kernels is compiling, or launches go to the emulator."""
    return active.get() is not None or (not _in_own_launch.get() and gluon.device_of().kind == "emu")


def _measure(ours: Call, theirs: Call, /, *args: Any, **kwargs: Any) -> Any:
    return (ours if _answers_are_ours() or "torch" not in sys.modules else theirs)(*args, **kwargs)
