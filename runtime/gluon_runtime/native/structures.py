"""What Python and the native launcher share. The launcher reads a named tuple's fields as consecutive words.

`Owner`, `Form` and `Recipe` are given to it as tuples of objects, and the others are packed into bytes.
"""

from __future__ import annotations

from typing import Any, NamedTuple

# CPython's objects, as far as its own macros read them.
TYPE, LENGTH, FLOAT_VALUE = object.__basicsize__ // 8 - 1, object.__basicsize__ // 8, object.__basicsize__ // 8
LIST_ITEMS = LENGTH + 1
ITEMS, CONTENTS = tuple.__basicsize__, bytes.__basicsize__ - 1

MOST_KEY_WORDS, MOST_VALUES, MOST_OBJECTS, MOST_BYTES = 512, 256, 128, 12 << 10
SLOTS, HASH_FACTOR = 2048, 0x2545F4914F6CDD1D

# How an argument is read: all of it goes into the key, or only what a kernel is specialized on.
EXACT, SPECIALIZED, GRID, STREAM = range(4)

# The codes of kinds. A compound constant is frozen anew at each call, so it is read only where one is expected.
TUPLE, LIST, ARRAY, DESCRIPTOR, CONSTANT, COMPOUND, UNREADABLE = range(7)

DIVISIBILITY = 16


class Owner(NamedTuple):
    """The `self` of one callable."""

    imports: bytes  # the addresses of the C functions
    kinds: bytes  # slots with the address of a type's `Kind`
    kind_of: Any  # gives that for an object. It keeps the bytes and the type alive for good
    constants: bytes  # slots with the number that stands for a constant
    number_of: Any  # gives that, and it is odd if the constant cannot change
    contexts: tuple[Any, ...]  # functions whose results belong to every key
    forms: dict[tuple[str, ...], dict[int, Form]]  # by the keywords and the count of other arguments
    no_keywords: tuple[()]
    fallback: Any


class Slot(NamedTuple):
    """An entry of a cache, in which an object's address decides its place."""

    object: int
    word: int


class Form(NamedTuple):
    modes: bytes  # a word for each argument
    recipes: dict[int, Recipe] | None  # by the hash of the key. With None, a call only gives its key
    runs: list[Recipe]  # those that have a `Line`


class Kind(NamedTuple):
    """How to read the objects of one type."""

    code: int
    exchange: int = 0  # DLPack's function from an array to a `Tensor`, if there is one
    glances: Any = ()  # by mode, functions from an array to its address and the rest of its key
    fields: Any = ()  # the names of a descriptor's base, shape and strides, and then those of its constants


class Recipe(NamedTuple):
    key: bytes  # ends with the count of values and the hash
    line: bytes  # empty, or a `Line` and its slopes
    guards: tuple[Any, ...]  # functions that must give true
    names: tuple[str, ...]  # of the arguments after the grid, and
    defaults: dict[str, Any]  # the other entries of the dict that a grid function gets
    stream: Any  # a function, of the argument `stream` if there is one
    allocators: tuple[Any, ...]  # functions, of the step if there is a line
    template: bytes
    moves: bytes
    maps: bytes
    steps: bytes
    recover: Any  # (the step's number, the driver's status, the buffer) repeats a launch that failed, or raises
    finish: Any  # from the arguments and the new arrays to the result, or a tuple with just the result


class Line(NamedTuple):
    """Makes a recipe serve the keys `key + slopes * step`. The step then follows the values of the arguments."""

    pivot: int  # a word whose slope is 1
    first: int
    last: int


class Move(NamedTuple):
    """Copies `value * slope + base` to the buffer if that is from `least` to `most`, and without the bits `zeros`."""

    source: int
    slope: int
    base: int
    offset: int
    mask: int  # of the bits that it takes there
    least: int
    most: int
    zeros: int
    factor: int  # or 0 to round a double to a float


class Map(NamedTuple):
    """Turns the address at `offset` into a tensor map, with the extents and strides that follow that."""

    offset: int
    strides: int  # their offset
    rank: int
    itemsize: int
    encode: int  # cuTensorMapEncodeTiled, and its other arguments
    type: int
    box: int
    steps: int
    swizzle: int
    l2: int
    fill: int


class Step(NamedTuple):
    """One launch."""

    start: int  # in the buffer; its other offsets count from there
    submit: int  # cuLaunchKernelEx
    function: int
    config: int
    pointers: int  # the offset of a list with each parameter's offset
    pointer_count: int
