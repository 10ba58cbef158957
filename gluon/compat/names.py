"""Which of our modules stands for each of Triton's."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from functools import cache, partial
from types import ModuleType
from typing import Any

import gluon

GLUON = "triton.experimental.gluon"


def gluon_module(name: str) -> ModuleType | None:
    """Triton keeps many public names in private modules, such as `language._layouts`: those are their package."""
    parts = ["gluon", *name.removeprefix(GLUON).split(".")[1:]]
    if parts[-1].startswith("_"):
        parts.pop()
    try:
        return importlib.import_module(".".join(parts))
    except ModuleNotFoundError as error:
        if not ".".join(parts).startswith(error.name or "?"):
            raise
        return None


class _Namespace(ModuleType):
    """A package whose names are computed when they are first read."""

    def __init__(self, name: str, **sources: Callable[[], Any]) -> None:
        super().__init__(name, "A stand-in from gluon.compat.")
        self.__path__: list[str] = []
        self.__spec__ = importlib.machinery.ModuleSpec(name, None, is_package=True)
        self._sources = sources

    def __getattr__(self, name: str) -> Any:
        source = self._sources.get(name) or STAND_INS.get(f"{self.__name__}.{name}")
        if source is None:
            raise AttributeError(f"gluon.compat has no stand-in for {self.__name__}.{name}")
        return source()


def _module(name: str) -> Callable[[], Any]:
    return partial(importlib.import_module, name)


def _from(module: str, *names: str) -> dict[str, Callable[[], Any]]:
    return {name: partial(lambda name: getattr(importlib.import_module(module), name), name) for name in names}


def _namespace(name: str, **sources: Callable[[], Any]) -> dict[str, Callable[[], Any]]:
    return {name: cache(lambda: _Namespace(name, **sources))}


def set_allocator(allocator: Any) -> None:
    """Has no effect: the runtime allocates a kernel's scratch memory itself."""


_JIT = _from("gluon", "jit", "JITFunction", "constexpr_function", "reinterpret")
_TUNING = _from("gluon", "autotune", "heuristics", "Config")
_ERRORS = dict.fromkeys(("CompilationError", "OutOfResources"), lambda: gluon.CompilationError)
_TL = _module("gluon.compat.tl")


def _libdevice() -> Any:
    return gluon.language.extra.libdevice


STAND_INS: dict[str, Callable[[], Any]] = {
    **_namespace(
        "triton",
        **_JIT | _TUNING | _ERRORS | _from("gluon", "cdiv", "next_power_of_2", "must_use_result"),
        __version__=lambda: "3.6.0",
        set_allocator=lambda: set_allocator,
    ),
    **_namespace("triton.experimental", gluon=_module(GLUON)),
    **dict.fromkeys(("triton.language", "triton.language.core", "triton.language.math"), _TL),
    "triton.language.standard": _TL,
    **_namespace("triton.language.extra"),
    **_namespace("triton.language.extra.cuda"),
    **_namespace("triton.language.extra.hip"),
    **{f"triton.language.extra.{vendor}libdevice": _libdevice for vendor in ("", "cuda.", "hip.")},
    "triton.language.target_info": _module("gluon.compat.target_info"),
    **_namespace("triton.testing", **_from("gluon.testing", "do_bench")),
    **_namespace("triton.runtime", **_TUNING | _ERRORS | _from("gluon", "JITFunction")),
    **_namespace("triton.runtime.jit", **_JIT),
    **_namespace("triton.runtime.autotuner", **_TUNING),
    **_namespace("triton.runtime.errors", **_ERRORS),
    "triton.runtime.driver": _module("gluon.compat.driver"),
    **_namespace("triton.backends"),
    **_namespace("triton.backends.compiler", **_from("gluon.compat.driver", "GPUTarget")),
}
