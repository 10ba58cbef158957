"""Numbers that stand for a user's `@gluon.jit` functions, which torch's operators cannot take as they are."""

from __future__ import annotations

import ctypes
import threading
from typing import Any

import gluon
from gluon.kernels.operators import run_while_tracing

_functions: list[Any] = []
_handles: dict[int, int] = {}  # by the function's id, which stays its own while the list holds it
_adding = threading.Lock()


def handle_of(function: Any, name: str) -> int:
    """The handle holds for this process. Errors call the function `name`."""
    if not isinstance(function, gluon.JITFunction):
        raise TypeError(f"{name} must be a function with @gluon.jit, not {type(function).__name__}")
    return _handle_at(id(function))


@run_while_tracing
def _handle_at(address: int) -> int:
    """torch 2.11 passes only plain constants to such a function. It takes an `id` as one, and guards the object."""
    if address not in _handles:
        with _adding:
            _functions.append(ctypes.cast(address, ctypes.py_object).value)
            _handles.setdefault(address, len(_functions) - 1)
    return _handles[address]


def function_of(handle: int | None) -> Any:
    return None if handle is None else _functions[handle]
