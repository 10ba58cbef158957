"""The tables of instructions and of functions that the emulator knows."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, TypeVar

from gluon_runtime.emulator.amdgpu.syntax import Cursor
from gluon_runtime.emulator.amdgpu.types import Type, Value

if TYPE_CHECKING:
    from gluon_runtime.emulator.amdgpu.decoder import Decoder


@dataclass(slots=True)
class Call:
    name: str  # as registered
    suffix: str  # the rest of the callee's name
    type: Type
    args: list[Value]
    rest: Cursor


Instruction = Callable[["Decoder", str, Cursor], Value | None]
Intrinsic = Callable[["Decoder", Call], Value | None]
INSTRUCTIONS: dict[str, Instruction] = {}
INTRINSICS: dict[str, Intrinsic] = {}
_Handler = TypeVar("_Handler", bound=Callable)


def _registrar(table: dict, prefix: str) -> Callable[..., Callable[[_Handler], _Handler]]:
    def names(*keys: str) -> Callable[[_Handler], _Handler]:
        def register(handler: _Handler) -> _Handler:
            table.update((prefix + key, handler) for key in keys)
            return handler

        return register

    return names


instruction = _registrar(INSTRUCTIONS, "")
function = _registrar(INTRINSICS, "")
llvm = _registrar(INTRINSICS, "llvm.")
amdgcn = _registrar(INTRINSICS, "llvm.amdgcn.")


def _is_type(word: str) -> bool:
    return word.rstrip("0123456789") in ("i", "f", "bf", "p") or (word[:1] == "v" and word[1:2].isdigit())


@cache
def find_intrinsic(callee: str) -> tuple[Intrinsic, str, str] | None:
    """The handler, its short name and the suffix. Only a key that ends in `*` takes a suffix that is not just types."""
    words = callee.split(".")
    for end in range(len(words), 0, -1):
        key, suffix = ".".join(words[:end]), words[end:]
        handler = INTRINSICS.get(key + ".*") or (INTRINSICS.get(key) if all(map(_is_type, suffix)) else None)
        if handler:
            return handler, key.removeprefix("llvm.").removeprefix("amdgcn."), ".".join(suffix)
    return None
