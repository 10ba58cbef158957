"""A cursor in TTGIR text. MLIR's tokens depend on context, as in `8x8xf16`, so the parser asks for each by pattern."""

from __future__ import annotations

import re
from bisect import bisect_right
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import TypeVar

from gluon.core.errors import CompilationError
from gluon.core.location import Location
from gluon.ir.text.literals import BARE_NAME, unquote

MAX_CHARACTERS = 1 << 25
MAX_DEPTH = 100

STRING = re.compile(r'"(?:[^"\\\n]|\\.)*+"')
SUFFIX = r"[A-Za-z0-9_$.\-]+"  # what follows % or ^
_INTEGER = re.compile(r"-?(?:0x[0-9A-Fa-f]{1,16}|[0-9]{1,20})(?![0-9A-Za-z.])")
_SPACE = re.compile(r"(?:\s+|//[^\n]*)*+")
_NEXT = re.compile(r"[%^#!@]?[\w$.]{1,40}|.", re.DOTALL)
T = TypeVar("T")


class Mismatch(CompilationError):
    """The text is not what was expected here, though it may be something else."""


@cache
def _token(text: str) -> re.Pattern[str]:
    return re.compile(re.escape(text) + r"(?![\w$.])" * text[-1].isalnum())


class Scanner:
    """`position` is always at the start of a token, or at the end."""

    def __init__(self, text: str, filename: str) -> None:
        self.filename = filename
        if len(text) > MAX_CHARACTERS:
            cause = f"the text has {len(text)} characters, which exceeds the limit of {MAX_CHARACTERS}"
            raise CompilationError(cause, location=Location(filename, 1))
        self.text = re.sub(r"\r\n?", "\n", text.removeprefix("\ufeff"))
        self._line_starts = [0, *(match.end() for match in re.finditer("\n", self.text))]
        self._depth = 0
        self.seek(0)

    def seek(self, position: int) -> None:
        self.position: int = _SPACE.match(self.text, position).end()  # type: ignore[union-attr]

    def where(self, position: int | None = None) -> Location:
        position = self.position if position is None else position
        line = bisect_right(self._line_starts, position)
        return Location(self.filename, line, position - self._line_starts[line - 1])

    def error(self, cause: str, position: int | None = None, mend: str | None = None) -> CompilationError:
        return CompilationError(cause, mend, self.where(position))

    def mismatch(self, expected: str) -> Mismatch:
        found = _NEXT.match(self.text, self.position)
        cause = f"expected {expected}, but found {repr(found[0]) if found else 'the end of the text'}"
        return Mismatch(cause, location=self.where())

    def at(self, prefix: str | tuple[str, ...]) -> bool:
        return self.text.startswith(prefix, self.position)

    def match(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        found = pattern.match(self.text, self.position)
        if found:
            self.seek(found.end())
        return found

    def require(self, pattern: re.Pattern[str], expected: str) -> re.Match[str]:
        if found := self.match(pattern):
            return found
        raise self.mismatch(expected)

    def accept(self, token: str) -> bool:
        return self.match(_token(token)) is not None

    def expect(self, *tokens: str) -> None:
        for token in tokens:
            if not self.accept(token):
                raise self.mismatch(repr(token))

    def string(self) -> str:
        return unquote(self.require(STRING, "a string")[0])

    def name(self) -> str:
        return self.string() if self.at('"') else self.require(BARE_NAME, "a name")[0]

    def symbol(self) -> str:
        self.expect("@")
        return self.name()

    def integer(self) -> int:
        text = self.require(_INTEGER, "an integer of at most 64 bits")[0]
        return int(text, 16 if "x" in text else 10)

    def at_integer(self) -> bool:
        return _INTEGER.match(self.text, self.position) is not None

    def separated(self, item: Callable[[], T]) -> list[T]:
        """One or more, with commas."""
        items = [item()]
        while self.accept(","):
            items.append(item())
        return items

    def enclosed(self, brackets: str, item: Callable[[], T]) -> list[T]:
        """Any number, with commas, in a pair of brackets."""
        self.expect(brackets[0])
        with self.nested():
            items = [] if self.at(brackets[1]) else self.separated(item)
        self.expect(brackets[1])
        return items

    @contextmanager
    def nested(self) -> Iterator[None]:
        if self._depth >= MAX_DEPTH:
            raise self.error(f"the nesting exceeds the limit of {MAX_DEPTH} levels")
        self._depth += 1
        try:
            yield
        finally:
            self._depth -= 1

    @contextmanager
    def checking(self, what: str, position: int) -> Iterator[None]:
        """Around a constructor or a type rule. These may take for granted what only a text can get wrong."""
        try:
            yield
        except CompilationError as error:
            raise error.at(self.where(position)) from None
        except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
            raise self.error(f"{what} is malformed ({error})", position) from error
