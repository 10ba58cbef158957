"""LLVM's text as its own printer writes it: one instruction a line, and a cursor over a line's tokens."""

from __future__ import annotations

import os
import re
from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property

from gluon_runtime.emulator.amdgpu import types
from gluon_runtime.emulator.amdgpu.types import Type, Unsupported

# The common types are single tokens. Commas carry no meaning, so they are left out.
_TOKEN = re.compile(
    r'[%@!c]?"[^"]*"|ptr addrspace\(\d+\)|[-+\w.$%@!#]+|<\d+ x (?:ptr addrspace\(\d+\)|\w+)>|[^\s,]', re.ASCII
)
_NAME = r'(?:"[^"]*"|[-\w.$]+)'
_LABEL = re.compile(rf"({_NAME}):")
_TARGET = re.compile(rf"label (%{_NAME})")
_DEFINED = re.compile(rf"@({_NAME})\(")
_UNNAMED_PARAMETER = re.compile(r"%\d+[,)]")
_FIELD = re.compile(r'(\w+): ("[^"]*"|[^,)]+)')
_ESCAPE = re.compile(rb"\\(\\|[0-9A-Fa-f]{2})")
_SIMPLE_TYPE = re.compile(r"i(\d+)|ptr addrspace\((\d+)\)|<(\d+) x (.+)>")
_simple_types: dict[str, Type] = dict(types.NAMED)

Line = tuple[int, str]  # its number and its text


def unquote(token: str) -> bytes:
    text = token[token.index('"') + 1 : token.rindex('"')].encode()
    return _ESCAPE.sub(lambda match: b"\\" if match[1] == b"\\" else bytes.fromhex(match[1].decode()), text)


def _simple_type(token: str) -> Type | None:
    found = _simple_types.get(token)
    if found is None and (match := _SIMPLE_TYPE.fullmatch(token)):
        if match[1]:
            found = types.integer(int(match[1]))
        elif match[2]:
            found = types.pointer(int(match[2]))
        elif element := _simple_type(match[4]):
            found = types.vector(element, int(match[3]))
        if found:
            _simple_types[token] = found
    return found


class Cursor:
    __slots__ = ("at", "module", "tokens")

    def __init__(self, module: Module, text: str) -> None:
        self.module, self.at = module, 0
        self.tokens: list[str] = _TOKEN.findall(text)
        self.tokens.append("")

    def peek(self) -> str:
        return self.tokens[self.at]

    def next(self) -> str:
        self.at += 1
        return self.tokens[self.at - 1]

    def accept(self, token: str) -> bool:
        found = self.tokens[self.at] == token
        self.at += found
        return found

    def skip(self) -> None:
        """Pass one token, and the group in parentheses that follows it."""
        self.at += 1
        depth = 0
        while depth or self.tokens[self.at] == "(":
            depth += {"(": 1, ")": -1}.get(self.next(), 0)

    def after(self, token: str) -> str | None:
        """What follows a keyword in the rest of the line."""
        rest = self.tokens[self.at :]
        return rest[rest.index(token) + 1] if token in rest else None

    def type(self) -> Type:
        """The next type. Flags and attributes before it are skipped."""
        while True:
            token = self.tokens[self.at]
            if found := _simple_types.get(token) or _simple_type(token):
                self.at += 1
                return found
            if token in ("{", "[", "<") or token[0] == "%":
                return self._aggregate()
            self.skip()

    def _aggregate(self) -> Type:
        token = self.next()
        if token[0] == "%":
            return Cursor(self.module, self.module.types[token]).type()
        if token == "[":
            count, _, element, _ = int(self.next()), self.next(), self.type(), self.next()
            return types.array(element, count)
        packed = token == "<" and self.accept("{")
        members = []
        while not self.accept("}"):
            members.append(self.type())
        self.at += packed
        return types.struct(tuple(members), packed)


@dataclass(eq=False)
class Function:
    name: str
    header: Line
    body: list[str] = field(repr=False)

    @cached_property
    def blocks(self) -> dict[str, list[Line]]:
        """By label, the entry first."""
        first, header = self.header
        # An entry without a label takes the number after those of the parameters.
        label = f"%{len(_UNNAMED_PARAMETER.findall(header, header.index('@')))}"
        blocks: dict[str, list[Line]] = {}
        lines: list[Line] = []
        for number, text in enumerate(self.body, first + 1):
            if text.lstrip()[:1] in ("", ";"):
                continue
            if text.startswith(("    ", "  ]")):
                if "#dbg_" not in text:  # the cases of a switch
                    lines[-1] = lines[-1][0], lines[-1][1] + text
            elif text.startswith("  "):
                if not lines:
                    blocks[label] = lines
                lines.append((number, text))
            elif match := _LABEL.match(text):
                label, lines = "%" + match[1], []
        return blocks

    @cached_property
    def order(self) -> dict[str, int]:
        """The reachable blocks in reverse postorder, in which every value but a phi's operand is defined before use."""
        entry = next(iter(self.blocks))
        finished, seen, stack = [], {entry}, [(entry, self._successors(entry))]
        while stack:
            label, rest = stack[-1]
            if not rest:
                finished.append(stack.pop()[0])
            elif (child := rest.pop()) not in seen:
                seen.add(child)
                stack.append((child, self._successors(child)))
        return {label: rank for rank, label in enumerate(reversed(finished))}

    @cached_property
    def mentions(self) -> Counter[str]:
        return Counter(re.findall(f"%{_NAME}", "\n".join(line.partition("; preds")[0] for line in self.body)))

    def _successors(self, label: str) -> list[str]:
        return _TARGET.findall(self.blocks[label][-1][1])


class Module:
    """An index of the text. Nothing is parsed until it is used, since linked libraries are mostly dead weight."""

    def __init__(self, text: str) -> None:
        self.functions: dict[str, Function] = {}
        self.globals: dict[str, str] = {}
        self.types: dict[str, str] = {}
        self.metadata: dict[str, str] = {}
        self.attributes: dict[str, str] = {}
        self._files: dict[str, str] = {}
        tables = {"@": self.globals, "%": self.types, "!": self.metadata, "a": self.attributes}
        lines, at = text.split("\n"), 0
        while at < len(lines):
            line = lines[at]
            at += 1
            if line.startswith("define") and (match := _DEFINED.search(line)):
                if "}" not in lines[at:]:
                    raise Unsupported(f"a function that never ends, at line {at}")
                name, end = plain_name(match[1]), lines.index("}", at)
                self.functions[name] = Function(name, (at, line), lines[at:end])
                at = end
            elif line[:1] in tables:
                name, _, rest = line.removeprefix("attributes ").partition(" = ")
                tables[line[0]][name] = rest

    def attributes_of(self, function: Function) -> str:
        header = function.header[1]
        return header + "".join(self.attributes.get(group, "") for group in re.findall(r"#\d+", header))

    def _fields(self, node: str) -> dict[str, str]:
        return dict(_FIELD.findall(self.metadata.get(node, "")))

    def locations(self, node: str) -> list[tuple[str, int, int]]:
        """The file, line and column of a `!dbg` node, and of the calls that it was inlined at."""
        found = []
        while fields := self._fields(node):
            found.append(
                (self._file(fields.get("scope", "")), int(fields.get("line", 0)), int(fields.get("column", 0)))
            )
            node = fields.get("inlinedAt", "")
        return found

    def _file(self, scope: str) -> str:
        if scope not in self._files:
            fields = self._fields(self._fields(scope).get("file", ""))
            parts = (unquote(fields.get(key, '""')).decode(errors="replace") for key in ("directory", "filename"))
            self._files[scope] = os.path.join(*parts)
        return self._files[scope]


def plain_name(name: str) -> str:
    return unquote(name).decode(errors="replace") if name.endswith('"') else name.removeprefix("@")
