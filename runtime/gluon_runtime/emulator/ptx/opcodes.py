"""The table of instructions. Each entry lists the modifiers that it understands, so that none is silently ignored."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, Any

import numpy as np

from gluon_runtime.emulator.core.code import Flow
from gluon_runtime.emulator.core.registers import DTYPES, Register, Window

if TYPE_CHECKING:
    from gluon_runtime.emulator.ptx.decoder import Decoder

INTEGERS = r"[su](?:8|16|32|64)"
SCALARS = r"[bsu](?:8|16|32|64)|f16|f32|f64|bf16"
SHARED = r"shared(?:::cta|::cluster)?"
ORDERING = r"weak|relaxed|acquire|release|acq_rel|cta|cluster|gpu|sys"
_TYPE = re.compile(r"pred|(?:[bsuf]|bf|tf)\d+(?:x2)?|u?e\dm\d(?:x2)?")


class Unsupported(Exception):
    """The decoder adds the instruction and its line."""


class Opcode:
    def __init__(self, text: str, name: str) -> None:
        self.text, self.name = text, name
        self.modifiers = text[len(name) :].split(".")[1:]
        self.types = [part for part in self.modifiers if _TYPE.fullmatch(part)]
        self._present = frozenset(self.modifiers)
        spaces = (part.partition("::")[0] for part in self.modifiers)
        self.spaces = [space for space in spaces if space in ("global", "shared", "local", "const", "param")]

    def __contains__(self, modifier: str) -> bool:
        return modifier in self._present

    def pick(self, *choices: str, default: str = "") -> str:
        return next((choice for choice in choices if choice in self._present), default)

    def numbers(self, pattern: str) -> list[int]:
        """The numbers in the first modifier that matches, such as those of `m16n8k8`."""
        match = next(filter(None, (re.fullmatch(pattern, part) for part in self.modifiers)), None)
        return [int(group) for group in match.groups()] if match else []

    @property
    def type(self) -> str:
        if not self.types:
            raise Unsupported("it has no type")
        return self.types[-1]


@cache
def size_of_type(kind: str) -> int:
    element, _, parts = kind.partition("x")
    return DTYPES[element].itemsize * int(parts or 1)


@dataclass
class Formula:
    """What an arithmetic instruction computes: a NumPy function, and the types as which it sees its operands."""

    function: Callable[..., Any]
    results: tuple[str, ...]
    operands: tuple[str, ...]
    flow: Flow = Flow.WHOLE
    carry_in: bool = False  # the carry flag is the last operand
    carry_out: bool = False  # and the last result
    alone: Formula | None = None  # a cheaper one, for when only the first result is wanted

    def bind(self, kinds: tuple[str, ...], writes: tuple[Register, ...], reads: tuple[Register, ...]) -> Callable:
        """`kinds` are the types as which the results are written. The common shapes avoid loops and temporaries."""
        function, operands, kind, d = self.function, self.operands, kinds[0], writes[0]
        if len(writes) > 1 or not 0 < len(reads) < 4:

            def run(window: Window) -> None:
                values = function(*[window[each][register] for each, register in zip(operands, reads)])
                for each, register, value in zip(kinds, writes, values if len(self.results) > 1 else (values,)):
                    window[each][register][...] = value

            return run
        if len(self.results) > 1:
            function = lambda *values: self.function(*values)[0]  # noqa: E731
        return _BINDERS[len(reads)](function, kind, d, *operands, *reads)


def _unary(function: Callable, kind: str, d: Register, first: str, a: Register) -> Callable:
    def run(window: Window) -> None:
        window[kind][d][...] = function(window[first][a])

    return run


def _binary(function: Callable, kind: str, d: Register, first: str, second: str, a: Register, b: Register) -> Callable:
    def in_place(window: Window) -> None:
        rows = window[first]
        function(rows[a], rows[b], out=window[kind][d])

    def run(window: Window) -> None:
        window[kind][d][...] = function(window[first][a], window[second][b])

    return in_place if type(function) is np.ufunc and first == second and kind in (first, "pred") else run


def _ternary(
    function: Callable,
    kind: str,
    d: Register,
    first: str,
    second: str,
    third: str,
    a: Register,
    b: Register,
    c: Register,
) -> Callable:
    def run(window: Window) -> None:
        window[kind][d][...] = function(window[first][a], window[second][b], window[third][c])

    return run


_BINDERS: dict[int, Callable[..., Callable]] = {1: _unary, 2: _binary, 3: _ternary}

Handler = Callable[["Decoder", Opcode, list[str]], None]
_TABLE: defaultdict[str, list[tuple[str, Callable[[Opcode], Handler]]]] = defaultdict(list)


def instruction(names: str, modifiers: str = "") -> Callable[[Handler], Handler]:
    """Register a function that decodes the instructions in `names`, when `modifiers` matches each of theirs."""

    def register(handler: Handler) -> Handler:
        for name in names.split():
            _TABLE[name].append((modifiers, lambda _: handler))
        return handler

    return register


def formula(names: str, modifiers: str) -> Callable[[Callable[[Opcode], Formula]], Callable[[Opcode], Formula]]:
    """Like `instruction`, for a function that only has to say what is computed."""

    def register(describe: Callable[[Opcode], Formula]) -> Callable[[Opcode], Formula]:
        def make(op: Opcode) -> Handler:
            described = describe(op)
            return lambda decoder, _, args: decoder.apply(described, args)

        for name in names.split():
            _TABLE[name].append((modifiers, make))
        return describe

    return register


@cache
def look_up(text: str) -> tuple[Opcode, Handler]:
    name = text
    while name and name not in _TABLE:
        name = name.rpartition(".")[0]
    if not name:
        raise Unsupported("it is not among the instructions that the emulator knows")
    op = Opcode(text, name)
    unknown = []
    for modifiers, make in _TABLE[name]:
        unknown.append([part for part in op.modifiers if not re.fullmatch(modifiers, part)])
        if not unknown[-1]:
            return op, make(op)
    raise Unsupported(f"the emulator does not know `.{min(unknown, key=len)[0]}` on `{name}`")
