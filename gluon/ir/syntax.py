"""How an operation is written in TTGIR. One format drives both the printer and the parser.

    @op("tt.load", syntax=Syntax("$ptr[[, $mask]] attr-dict : type($ptr)", volatile=Attr("isVolatile", default=False)))

    $name         an operand (all of them, with commas, if it is variadic), or an attribute written in line
    [[ ... ]]     left out unless something in it is present, or differs from its default
    attr-dict     in braces: the attributes that the format names nowhere else, and the tags
    type($name)   the operand's type; also type(operands), type(results), and type(result) if all results share one
    tensor($name) the operand's type, which counts as absent for a scalar
    pairs($a,$b)  two variadic operands of one length, as `%a0[%b0], %a1[%b1]`
    signature     (type(operands)) -> type(results)

Anything else stands for itself. An operation without a format is written in MLIR's generic form.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

AS_DECLARED: Any = object()


class Attr:
    """An attribute that the text knows as `name`. With a `default`, it is left out when it has that value."""

    def __init__(self, name: str, default: Any = AS_DECLARED, bits: int = 32) -> None:
        self.name = name
        self.default = default
        self.bits = bits


class Flag(Attr):
    """A boolean that is true by being there. In line it is written as nothing: `[[keyword$flag]]`."""

    def __init__(self, name: str) -> None:
        super().__init__(name, default=False)


class Symbol(Attr):
    """The name of a function, written `@name`."""


class Enum(Attr):
    """Written as one of `words` in line, and as its number in braces.

    The words count up from `first`, or from wherever "word=7" says. Each stands for itself as a string, unless
    `values` gives it another Python value.
    """

    def __init__(
        self, name: str, words: str, first: int = 0, default: Any = AS_DECLARED, bits: int = 32, **values: Any
    ) -> None:
        super().__init__(name, default, bits)
        self.words: dict[Any, str] = {}
        self.numbers: dict[Any, int] = {}
        for entry in words.split():
            word, _, number = entry.partition("=")
            first = int(number or first)
            value = values.get(word, word)
            self.words[value], self.numbers[value] = word, first
            first += 1


RESULT_DTYPE = Attr("")  # for an attribute that is not written, because it is the dtype of the result


class Syntax:
    """A format, and the spelling of each attribute that is not simply its Python name.

    `ignores` names attributes that the parser accepts and drops: hints that do not change what the operation does.
    """

    def __init__(self, format: str | None = None, /, ignores: Iterable[str] = (), **attributes: str | Attr) -> None:
        self.format = format
        self.ignores = frozenset(ignores)
        self.attributes = {name: Attr(a) if isinstance(a, str) else a for name, a in attributes.items()}
