"""Runs files that were written for Triton's Gluon, unedited. Nothing is patched until `install()` is called.

`triton.experimental.gluon` and its submodules become this package. If Triton is installed, its other names stay its
own, and are translated when a kernel of ours reads them. If it is not, stand-ins provide those that such files use.
"""

from __future__ import annotations

import builtins
import importlib
import importlib.util
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from gluon.compat.names import GLUON, STAND_INS, gluon_module

__all__ = ["install"]


class _Alias:
    """A loader that makes a name stand for an existing module."""

    def __init__(self, module: ModuleType) -> None:
        self.module = module

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, placeholder: ModuleType) -> None:
        sys.modules[placeholder.__name__] = self.module


class _Adapting:
    """A loader that lets Triton's own load it, and then adapts it."""

    def __init__(self, loader: Any) -> None:
        self.loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self.loader, name)

    def exec_module(self, module: ModuleType) -> None:
        from gluon.compat.beside import adapt

        self.loader.exec_module(module)
        adapt(module)


class _Finder:
    def __init__(self, triton: ModuleSpec | None) -> None:
        self.triton = triton

    def find_spec(self, name: str, path: Sequence[str] | None = None, target: Any = None) -> ModuleSpec | None:
        if name == "triton" and self.triton:
            if not isinstance(self.triton.loader, _Adapting):
                self.triton.loader = _Adapting(self.triton.loader)  # type: ignore[assignment]
            return self.triton
        if name == GLUON or name.startswith(f"{GLUON}."):
            module = gluon_module(name)
        elif name in STAND_INS and not self.triton:
            module = STAND_INS[name]()
        elif name == "triton.experimental" and importlib.machinery.PathFinder.find_spec(name, path) is None:
            module = STAND_INS[name]()  # a Triton from before Gluon
        else:
            return None
        return ModuleSpec(name, _Alias(module), is_package=True) if module else None  # type: ignore[arg-type]


def install() -> None:
    """Call this before the first import of a file that uses `triton.experimental.gluon`. Later calls do nothing."""
    if any(isinstance(finder, _Finder) for finder in sys.meta_path):
        return
    if sys.modules.get("triton", ...) is None:  # the import was blocked
        del sys.modules["triton"]
        triton = None
    else:
        triton = _find_triton()
    sys.meta_path.insert(0, _Finder(triton))
    if triton is None:
        _hide_stand_ins()
    for name in [name for name in sys.modules if name == GLUON or name.startswith(f"{GLUON}.")]:
        del sys.modules[name]
    if "triton" in sys.modules:
        from gluon.compat.beside import adapt

        adapt(sys.modules["triton"])
    if "triton.experimental" in sys.modules:
        importlib.import_module(GLUON)  # rebinds the attribute of its parent


def _hide_stand_ins() -> None:
    """A framework that can import `triton` takes it for a compiler, and torch then fails to load."""
    plain_import = builtins.__import__

    def guarded(name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0) -> ModuleType:
        if not level and name.partition(".")[0] == "triton":
            if (globals or {}).get("__name__", "").partition(".")[0] in ("torch", "jax"):
                raise ModuleNotFoundError(f"No module named {name!r}", name=name)
        return plain_import(name, globals, locals, fromlist, level)

    builtins.__import__ = guarded


def _find_triton() -> ModuleSpec | None:
    try:
        spec = importlib.util.find_spec("triton")
    except ImportError:
        return None
    return spec if spec and spec.origin else None  # a stray folder of that name is no Triton
