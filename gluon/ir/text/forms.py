"""Turns the format of an operation into a list of pieces, which the printer and the parser both follow."""

from __future__ import annotations

import re
from collections.abc import Iterator
from functools import cache
from typing import Any, NamedTuple

from gluon.ir.declare import OpKind
from gluon.ir.syntax import AS_DECLARED, RESULT_DTYPE, Attr, Syntax

SEGMENTS = "operandSegmentSizes"
_PIECE = re.compile(r"( *\[\[|\]\](?!\])| *attr-dict|signature|(?:type|tensor)\(\$?\w+\)|pairs\(\$\w+,\$\w+\)|\$\w+)")


class Piece(NamedTuple):
    """`role` and what `subject` then is:

    "text", the text; "operand", "type" and "tensor", a parameter's position; "attribute", its Python name; "group",
    a list of pieces; "pairs", two positions. "attr-dict", "signature", "operands", "result" and "results" have none.
    """

    role: str
    subject: Any = None


class Form:
    """The syntax of one kind of operation. `pieces` is None for the generic form."""

    def __init__(self, kind: OpKind) -> None:
        syntax = kind.syntax if isinstance(kind.syntax, Syntax) else Syntax(kind.syntax)
        if unknown := syntax.attributes.keys() - kind.attributes.keys():
            raise ValueError(f"the syntax of {kind.name} spells {sorted(unknown)}, which are not its attributes")
        spellings = {name: syntax.attributes.get(name) or Attr(name) for name in kind.attributes}
        self.kind = kind
        self.ignores = syntax.ignores
        self.derived = [name for name, attr in spellings.items() if attr is RESULT_DTYPE]
        written = [(name, attr) for name, attr in spellings.items() if attr is not RESULT_DTYPE]
        self.attributes = dict(sorted(written, key=lambda entry: entry[1].name))
        self.defaults = kind.defaults | {n: a.default for n, a in written if a.default is not AS_DECLARED}
        self.flexible = [index for index, p in enumerate(kind.parameters) if p.optional or p.variadic]
        self.pieces = None if syntax.format is None else self._read_format(syntax.format)
        inline = {piece.subject for piece in _flatten(self.pieces or []) if piece.role == "attribute"}
        self.in_braces = {name: attr for name, attr in self.attributes.items() if name not in inline}

    def _read_format(self, format: str) -> list[Piece]:
        stack: list[list[Piece]] = [[]]
        for text in filter(None, _PIECE.split(format if format.startswith("(") else " " + format)):
            if text.endswith("[["):
                stack.append([Piece("text", text[:-2])])
            elif text == "]]" and len(stack) > 1:
                group = stack.pop()
                stack[-1].append(Piece("group", group))
            else:
                stack[-1].append(self._read_piece(text))
        pieces = list(_flatten(stack[0]))
        paired = [position for piece in pieces if piece.role == "pairs" for position in piece.subject]
        operands = sorted(paired + [piece.subject for piece in pieces if piece.role == "operand"])
        if len(stack) > 1 or Piece("attr-dict") not in pieces or operands != list(range(len(self.kind.parameters))):
            raise ValueError(f"the format of {self.kind.name} needs balanced groups, attr-dict and each operand once")
        return stack[0]

    def _read_piece(self, text: str) -> Piece:
        if text.strip() in ("attr-dict", "signature"):
            return Piece(text.strip())
        if text in ("type(operands)", "type(result)", "type(results)"):
            return Piece(text[5:-1])
        if not _PIECE.fullmatch(text):
            return Piece("text", text)
        if text.startswith("pairs("):
            return Piece("pairs", [self.kind.position[name] for name in re.findall(r"\$(\w+)", text)])
        role, _, name = text.rstrip(")").partition("$")
        if name in self.kind.position:
            return Piece(role.rstrip("(") or "operand", self.kind.position[name])
        if role or name not in self.attributes:
            raise ValueError(f"the format of {self.kind.name} has {text}, but there is no such parameter")
        return Piece("attribute", name)


def _flatten(pieces: list[Piece]) -> Iterator[Piece]:
    for piece in pieces:
        if piece.role == "group":
            yield from _flatten(piece.subject)
        else:
            yield piece


form_of = cache(Form)
