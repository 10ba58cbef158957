"""The spellings of layouts and of memory spaces. Vendors and plug-ins add theirs."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from gluon.core.errors import CompilationError
from gluon.ir.types import MemDescType, SharedType
from gluon.layouts.base import Layout

Fields = dict[str, Any]


class LayoutSpelling(NamedTuple):
    """`#name<{field = value, ...}>`. A layout with an `alias` is named once at the top of the module."""

    name: str
    alias: str | None
    write: Callable[[Any], Fields | None]  # None for a layout of this class that the spelling cannot express
    read: Callable[..., Layout]  # takes the fields as keywords
    frame: Callable[[dict[str, str]], str]  # what follows the name, given the text of each field


class MemorySpace(NamedTuple):
    name: str
    alias: str | None
    type: type[MemDescType]


def listed(fields: dict[str, str]) -> str:
    return ", ".join(f"{name} = {text}" for name, text in fields.items())


def in_braces(fields: dict[str, str]) -> str:
    return f"<{{{listed(fields)}}}>" if fields else ""


def without_braces(fields: dict[str, str]) -> str:
    return f"<{listed(fields)}>"


_BY_CLASS: dict[type, LayoutSpelling] = {}
_BY_NAME: dict[str, LayoutSpelling] = {}
MEMORY_SPACES: dict[str, MemorySpace] = {}


def register_layout(
    cls: type[Layout],
    name: str,
    alias: str | None = None,
    *,
    write: Callable[[Any], Fields | None] | None = None,
    read: Callable[..., Layout] | None = None,
    frame: Callable[[dict[str, str]], str] = in_braces,
) -> None:
    """Spells `cls` as `#name<{...}>`. Without `write` and `read`, the fields are those of the dataclass.

    A field holds an integer, a boolean, a string, a layout, or lists or dictionaries of these.
    """
    if name in _BY_NAME and _BY_CLASS.get(cls) is not _BY_NAME[name]:
        raise ValueError(f"the layout #{name} is registered twice")
    _BY_CLASS[cls] = _BY_NAME[name] = LayoutSpelling(name, alias, write or _own_fields, read or cls, frame)


def register_memory_space(type: type[MemDescType], name: str, alias: str | None = None) -> None:
    """Spells `type` as `!ttg.memdesc<..., #name>`."""
    MEMORY_SPACES[name] = MemorySpace(name, alias, type)


register_memory_space(SharedType, "ttg.shared_memory", "smem")


def memory_space_of(view: MemDescType) -> MemorySpace:
    for space in MEMORY_SPACES.values():
        if type(view) is space.type:
            return space
    raise CompilationError(f"{type(view).__name__} has no spelling in TTGIR", "give it one with register_memory_space")


def _own_fields(layout: Any) -> Fields:
    if not dataclasses.is_dataclass(layout):
        raise CompilationError(f"{type(layout).__name__} has no spelling in TTGIR", "give it one with register_layout")
    return {field.name: getattr(layout, field.name) for field in dataclasses.fields(layout) if field.init}


def _fallback(cls: type[Layout]) -> LayoutSpelling:
    """Whatever has no other spelling goes by its Python names, in our own dialect."""
    return LayoutSpelling(f"glx.{cls.__name__}", "layout", _own_fields, cls, in_braces)


def spell_layout(layout: Layout) -> tuple[LayoutSpelling, Fields]:
    spelling = next((_BY_CLASS[cls] for cls in type(layout).__mro__ if cls in _BY_CLASS), None)
    if spelling and (fields := spelling.write(layout)) is not None:
        return spelling, fields
    return _fallback(type(layout)), _own_fields(layout)


def _descendants(cls: type) -> Iterator[type]:
    children: list[type] = cls.__subclasses__()
    for child in children:
        yield child
        yield from _descendants(child)


def find_layout(name: str) -> LayoutSpelling | None:
    if name in _BY_NAME:
        return _BY_NAME[name]
    return next((_fallback(cls) for cls in _descendants(Layout) if f"glx.{cls.__name__}" == name), None)
