"""Splits PTX text into functions, variables and statements."""

from __future__ import annotations

import math
import re
import struct
from dataclasses import dataclass, field

from gluon_runtime.errors import LaunchError

_COMMENT = re.compile(r'("[^"\n]*")|//[^\n]*|/\*.*?\*/', re.S)
_FILE = re.compile(r'\.file\s+(\d+)\s+"((?:[^"\\]|\\.)*)"(?:[ \t]+"((?:[^"\\]|\\.)*)")?')
_TOP = re.compile(
    r"""\s*(?:
      \.(?:version|target|address_size|file)\b[^\n]*
    | \.section[^{]*\{[^}]*\}
    | \.(?:pragma|alias)[^;]*;
    | (?:\.(?:visible|extern|weak|common)\s+)*
      (?: \.(?P<kind>entry|func)\s*(?:\((?P<results>[^)]*)\))?\s*(?P<name>[\w$]+)\s*(?:\((?P<params>[^)]*)\))?
          (?P<directives>[^{;]*)(?P<end>[{;])
        | (?P<variable>\.(?:global|const|shared)\b[^;]*); )
    )""",
    re.X,
)
# A statement's groups are: line info, brace, label, guard, opcode, operands.
STATEMENT = re.compile(
    r"[\s;]*(?:\.loc\s([^\n]*)|([{}])|([\w$]+)\s*:(?!:)|(?:@\s*(!?\s*[%\w$]+)\s+)?([\w.:]+)\s*([^;]*);)"
)
_OPERAND = re.compile(r"\s*(\[[^\]]*\]|\{[^}]*\}|\([^)]*\)|[^,\s][^,]*)")
_VARIABLE = re.compile(r"((?:\s*\.[\w:]+(?:\s+\d+)?)+)\s*([%\w$]+)\s*((?:\[\w*\]\s*)*)(?:=(.*))?", re.S)
_TYPE = re.compile(r"\.(?:[bsuf]|bf)(\d+)(x2)?\b")


@dataclass
class Variable:
    space: str
    name: str
    kind: str  # of an element, such as "u32"
    size: int  # in bytes; 0 for the dynamic shared memory
    alignment: int
    initializer: list[str]


@dataclass
class Function:
    name: str
    results: list[Variable]
    params: list[Variable]
    directives: str
    body: list[re.Match[str]] | None  # matches of STATEMENT; None if the function is only declared


@dataclass
class Module:
    text: str
    files: dict[int, str] = field(default_factory=dict)
    variables: list[Variable] = field(default_factory=list)
    functions: dict[str, Function] = field(default_factory=dict)

    def line_of(self, position: int) -> int:
        return self.text.count("\n", 0, position) + 1


def split_operands(text: str) -> list[str]:
    if "{" in text or "(" in text:
        return [operand.rstrip() for operand in _OPERAND.findall(text)]
    return [operand.strip() for operand in text.split(",")] if text else []


def literal(text: str, kind: str) -> int:
    """The bits of a number, as an operand of some type. Raises ValueError for anything else."""
    digits = text.lstrip("-+")
    if digits[:2] in ("0f", "0F", "0d", "0D"):
        own = "f32" if digits[1] in "fF" else "f64"
        bits = int(digits[2:], 16) ^ (text[0] == "-") << int(own[1:]) - 1
        if kind == own or kind not in ("f32", "f64"):
            return bits
        value = struct.unpack("<f" if own == "f32" else "<d", bits.to_bytes(int(own[1:]) // 8, "little"))[0]
    elif kind in ("f32", "f64") and digits[:2] not in ("0x", "0X"):
        value = float(text)
    else:
        digits = digits.rstrip("U")
        number = int(digits, 8) if digits[:1] == "0" and digits.isdigit() else int(digits, 0)
        return -number if text[0] == "-" else number
    return int.from_bytes(struct.pack("<f" if kind == "f32" else "<d", value), "little")


def parse_variable(text: str) -> Variable:
    match = _VARIABLE.match(text)
    element = match and _TYPE.search(match[1])
    if not match or not element:
        raise LaunchError(f"the emulator cannot read the PTX declaration `{text.strip()[:80]}`")
    width = int(element[1]) // 8 * (2 if element[2] else 1)
    values = re.findall(r"[^\s{},]+", match[4] or "")
    count = math.prod(int(extent, 0) if extent else len(values) for extent in re.findall(r"\[(\w*)\]", match[3]))
    # The alignment after `.ptr` is that of the memory pointed to.
    stated = re.search(r"\.align\s+(\d+)", match[1].partition(".ptr")[0])
    space = match[1].split(".")[1].strip()
    return Variable(space, match[2], element[0][1:], width * count, int(stated[1]) if stated else width, values)


def _variables(text: str | None) -> list[Variable]:
    return [parse_variable(part) for part in (text or "").split(",") if part.strip()]


def _unescape(text: str) -> str:
    return text.encode().decode("unicode_escape").encode("latin-1").decode(errors="replace")


def parse(text: str) -> Module:
    module = Module(text := _COMMENT.sub(lambda match: match[1] or "\n" * match[0].count("\n"), text).rstrip())
    for number, first, second in _FILE.findall(text, max(text.find(".file"), 0)):
        module.files[int(number)] = _unescape(
            second if second.startswith("/") else f"{first}/{second}" if second else first
        )
    position = 0
    while position < len(text):
        if not (match := _TOP.match(text, position)):
            raise _unreadable(module, position)
        position = match.end()
        if match["variable"]:
            module.variables.append(parse_variable(match["variable"]))
        elif match["kind"]:
            function = Function(match["name"], _variables(match["results"]), _variables(match["params"]), "", None)
            if match["end"] == "{":
                function.directives = match["directives"]
                function.body, position = _body(module, position)
            if function.body is not None or function.name not in module.functions:
                module.functions[function.name] = function
    return module


def _body(module: Module, position: int) -> tuple[list[re.Match[str]], int]:
    statements: list[re.Match[str]] = []
    depth, match_at, text = 1, STATEMENT.match, module.text
    while match := match_at(text, position):
        position = match.end()
        if brace := match[2]:
            depth += 1 if brace == "{" else -1
            if not depth:
                return statements, position
        statements.append(match)
    raise _unreadable(module, position)


def _unreadable(module: Module, position: int) -> LaunchError:
    rest = module.text[position:].lstrip()
    line = module.line_of(len(module.text) - len(rest))
    return LaunchError(f"the emulator cannot read line {line} of the PTX: `{rest[:80].partition(chr(10))[0]}`")
