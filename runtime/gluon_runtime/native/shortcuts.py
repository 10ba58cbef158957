"""Loads the native launcher, and makes Python callables of it."""

from __future__ import annotations

import ctypes
import mmap
import os
import struct
import sys
from array import array
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

from gluon_runtime import native
from gluon_runtime.native import launcher, readers, structures
from gluon_runtime.native.structures import Form, Owner, Recipe

MOST_RECIPES = 4096  # for one form of call
_MOST_FORMS, _MOST_RUNS = 32, 16
_FASTCALL_WITH_KEYWORDS = 0x80 | 0x02
_METHOD = struct.Struct("PPiP")  # PyMethodDef


class Loaded(NamedTuple):
    imports: bytes
    make: Callable[[Owner], Any]


def _is_known_interpreter() -> bool:
    """The launcher relies on the global lock, and reads tuples, lists, bytes and floats as CPython's macros do."""
    if (sys.implementation.name, sys.platform) != ("cpython", "linux") or "t" in sys.abiflags:
        return False
    if os.uname().machine != "x86_64" or struct.calcsize("P") != 8:
        return False

    def word(address: int, index: int = 0) -> int:
        return ctypes.c_size_t.from_address(address + 8 * index).value

    text, smallest = b"\7" + bytes(7), 5e-324  # whose bits are 1
    pair, listed = (text, smallest), [text]
    headers = word(id(pair), structures.TYPE), word(id(pair), structures.LENGTH), word(id(listed), structures.LENGTH)
    contents = word(id(text) + structures.CONTENTS), word(id(smallest), structures.FLOAT_VALUE)
    if (*headers, *contents) != (id(tuple), 2, 1, 7, 1):
        return False
    return word(id(pair) + structures.ITEMS) == word(word(id(listed), structures.LIST_ITEMS)) == id(text)


def _map(code: native.Code) -> int | None:
    """The address of a PyMethodDef for the code. Neither is ever unmapped, since objects may launch as they die."""
    word, name = ctypes.c_ssize_t, b"launch".ljust(32, b"\0")
    allocate = ctypes.CFUNCTYPE(word, *[word] * 6)(("mmap", ctypes.pythonapi))
    protect = ctypes.CFUNCTYPE(ctypes.c_int, *[word] * 3)(("mprotect", ctypes.pythonapi))
    size = _METHOD.size + len(name) + len(code.text)
    start = allocate(0, size, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, 0)
    if start == -1:
        return None
    method = _METHOD.pack(start + _METHOD.size, start + size - len(code.text) + code.entry, _FASTCALL_WITH_KEYWORDS, 0)
    ctypes.memmove(start, method + name + code.text, size)
    return None if protect(start, size, mmap.PROT_READ | mmap.PROT_EXEC) else start


@cache
def load() -> Loaded | None:
    """None if this process cannot run the launcher."""
    code = native.compiler.compile(launcher) if native.compiler and _is_known_interpreter() else None
    if not code or not all(hasattr(ctypes.pythonapi, name) for name in code.imports) or not (method := _map(code)):
        return None
    imports = array("Q", [ctypes.cast(ctypes.pythonapi[name], ctypes.c_void_p).value or 0 for name in code.imports])
    prototype = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)
    new_function = prototype(("PyCFunction_NewEx", ctypes.pythonapi))
    return Loaded(imports.tobytes(), lambda owner: new_function(method, owner, None))


class Shortcut:
    """`entry(*args, **kwargs)` follows a recipe if it has been taught one for such a call, and else calls `fallback`.

    A recipe holds only as long as each of the functions `contexts` gives the same.
    """

    def __init__(self, loaded: Loaded, fallback: Callable[..., Any], contexts: Sequence[Callable[[], Any]]) -> None:
        tables = readers.kind_slots, readers.packed_kind_of, readers.constant_slots, readers.number_of
        self._owner, self._make = Owner(loaded.imports, *tables, (*contexts,), {}, (), fallback), loaded.make
        self.entry = self._make(self._owner)

    def key_of(self, args: Sequence[Any], kwargs: dict[str, Any], modes: bytes) -> bytes | None:
        forms = {(*kwargs,): {len(args): Form(modes, None, [])}}
        return self._make(self._owner._replace(forms=forms, fallback=lambda *args, **kwargs: None))(*args, **kwargs)

    def teach(self, args: Sequence[Any], kwargs: dict[str, Any], modes: list[int], count: int, recipe: Recipe) -> bool:
        """Gives whether that is news: if the launcher knew the call and passed it on, it may well do so again.

        `modes` say how to read the arguments, and the recipe expects `count` values from them.
        """
        forms = self._owner.forms
        if len(modes) + len(recipe.allocators) > structures.MOST_OBJECTS or len(forms) >= _MOST_FORMS:
            return False
        by_count = forms.setdefault((*kwargs,), {})
        form = by_count.get(len(args))
        if form:  # a parameter that was once more than a constant stays so, lest its values all become keys
            modes = [*map(max, modes, array("q", form.modes))]
        packed = array("q", modes).tobytes()
        key = self.key_of(args, kwargs, packed)
        if key is None or (end := array("q", key[-16:]))[0] != count:
            return False
        recipes = form.recipes if form and form.modes == packed else None
        if recipes is None or len(recipes) >= MOST_RECIPES:
            by_count[len(args)] = Form(packed, recipes := {}, form.runs if form else [])
        is_news = end[1] not in recipes  # the hash, so of two keys that share one, the second is left to Python too
        recipes[end[1]] = Recipe(key, *recipe[1:])
        return is_news

    def teach_run(self, count: int, key: bytes, slopes: Sequence[int], steps: tuple[int, int], recipe: Recipe) -> None:
        """For calls of `count` exact arguments, of which one has been taught. See `Line`."""
        if form := self._owner.forms.get((), {}).get(count):
            line = array("q", [slopes.index(1), *steps, *slopes]).tobytes()
            form.runs[:] = *form.runs[1 - _MOST_RUNS :], Recipe(key, line, *recipe[2:])

    def forget(self) -> None:
        self._owner.forms.clear()
