"""The native launcher: machine code that repeats launches, and whole calls of the library, without running Python.

`launcher` is its source, and `shortcuts` makes callables of it. `readers` tells them how to read arguments, and
`recipes` writes what they are to do. The runtime has no compiler, so it goes without unless `compile_with` names one.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType
from typing import NamedTuple


@dataclass
class Code:
    """Machine code that runs at any address."""

    text: bytes
    entry: int  # an offset
    imports: tuple[str, ...]  # the C functions whose addresses it expects, in order


class Compiler(NamedTuple):
    is_enabled: Callable[[], bool]
    compile: Callable[[ModuleType], Code | None]


compiler: Compiler | None = None
_launched_once: set[object] | None = set()


def compile_with(given: Compiler) -> None:
    global compiler
    compiler = given


def is_enabled() -> bool:
    return compiler is not None and compiler.is_enabled()


def is_put_off(launched: object = None) -> bool:
    """Whether no kernel has been launched twice yet, counting this launch. A first launch never waits for LLVM."""
    global _launched_once
    if (seen := _launched_once) is None or launched in seen:
        _launched_once = None
        return False
    if launched:
        seen.add(launched)
    return True
