"""Tags: notes that any operation may carry beside its attributes. Each is declared once, with the type of its value."""

from __future__ import annotations

import types
import typing
from collections.abc import Mapping
from typing import Any, Generic, TypeVar

from gluon.ir.nodes import Op

T = TypeVar("T")
TAGS: dict[str, Tag[Any]] = {}


def _is_instance(value: Any, type: Any) -> bool:
    arguments = typing.get_args(type)
    if isinstance(type, types.UnionType):
        return any(_is_instance(value, choice) for choice in arguments)
    if typing.get_origin(type) is tuple:
        fits = isinstance(value, tuple) and (arguments[-1] is ... or len(value) == len(arguments))
        return fits and all(_is_instance(item, arguments[0]) for item in value)
    return value.__class__ is type


class Tag(Generic[T]):
    """Operations share their mappings of tags, so these methods replace a mapping and never change one."""

    def __init__(self, name: str, type: Any) -> None:
        if name in TAGS:
            raise ValueError(f"the tag {name} is declared twice")
        self.name, self.type = name, type
        TAGS[name] = self

    def __call__(self, value: T) -> Mapping[str, Any]:
        """The tags of a new operation that has only this one."""
        return {self.name: value}

    def __getitem__(self, op: Op) -> T:
        return (op.tags or {})[self.name]

    def __setitem__(self, op: Op, value: T) -> None:
        op.tags = merged(op.tags, self(value))

    def get(self, op: Op) -> T | None:
        return op.tags.get(self.name) if op.tags else None

    def accepts(self, value: Any) -> bool:
        return _is_instance(value, self.type)


def merged(*tags: Mapping[str, Any] | None) -> Mapping[str, Any] | None:
    """Later tags prevail."""
    return {name: value for mapping in tags if mapping for name, value in mapping.items()} or None


# The author's promises about an integer or a pointer: one number, or one for each dimension
Hint = int | tuple[int, ...]
CONTIGUITY = Tag[Hint]("tt.contiguity", Hint)
DIVISIBILITY = Tag[Hint]("tt.divisibility", Hint)
CONSTANCY = Tag[Hint]("tt.constancy", Hint)
HINTS = (CONTIGUITY, DIVISIBILITY, CONSTANCY)

# Only in `Function.arg_tags`
POINTER_RANGE = Tag[int]("tt.pointer_range", int)  # the bits that an offset into the array needs
DTYPE = Tag[str]("glx.dtype", str)  # of the scalar or the pointee, where the signless type hides it

STAGES = Tag[int]("glx.stages", int)  # the `num_stages` of one loop
FLATTEN = Tag[bool]("glx.flatten", bool)  # the loads of the loop inside this one may start an iteration early
TAKES_TURNS = Tag[bool]("glx.takes_turns", bool)  # the halves of the CTA are to ping-pong in this staged loop
SLOT = Tag[int]("glx.slot", int)  # in one iteration, views of a ring with different numbers are different slots
AGENT = Tag[str]("glx.agent", str)  # who runs the operation once the kernel is split
MANUAL = Tag[bool]("glx.manual", bool)  # no barrier or fence is inserted before the operation
PARTITIONS = Tag[tuple[str, ...]]("glx.partitions", tuple[str, ...])  # the names of the regions of `warp_specialize`

REASON = Tag[str]("glx.reason", str)  # why the compiler inserted a barrier, a fence or a wait
CHOICE = Tag[str]("glx.choice", str)  # the layout or the instruction that the compiler chose, for the report
WARNING = Tag[str]("glx.warning", str)  # how the compiler fell short of what the author asked for here
BLOCKING = Tag[bool]("glx.blocking", bool)  # on a function's return: each of its products is waited for at once
IMPLIED = Tag[bool]("glx.implied", bool)  # the author did not write this wait, so the compiler may weaken it
FRUGAL = Tag[bool]("glx.frugal", bool)  # the operation must take as little scratch memory as it can
UNUSED = Tag[bool]("glx.unused", bool)  # nothing reads the result of the atomic
EXTENT = Tag[tuple[int, int]](
    "glx.extent", tuple[int, int]
)  # where an allocation outside shared memory starts and ends
OWNERS = Tag[int]("glx.owners", int)  # accesses with equal values give each place to one warp, and need no barrier
