"""Compiles a module in a small part of Python to machine code for the host. The native launcher is written in it.

Every value is a signed 64-bit word. There are assignments, `if`, `while`, `for` over a rising `range`, and integer
operators, of which `//` and `%` round as in C. The module's integers are constants. Besides:

    p[i]           the i-th word at the address p
    p.field        the same, where p is annotated with a named tuple that has this field
    c.name         the address of a symbol of C, from the table that the first function assigns to `imports`
    f(...)         a call of one of the module's functions, or of an address
    stack(n)       n bytes that last until the function returns; more than 128 are aligned to 128
    sizeof(T)      the bytes of a named tuple's words
    int32(x)       the low half, as a C function that returns an int leaves it
    fp32(x)        the bits of a float, from those of a double
"""

from __future__ import annotations

import ast
from collections.abc import Callable
from typing import Any

from gluon.codegen import elf, toolchain
from gluon_runtime.native import Code

TRIPLE = "x86_64-unknown-linux-gnu"

_ATTRIBUTES = 'nounwind "no-builtins" "no-jump-tables"="true"'  # either would need a linker
_OPERATORS: dict[type, str] = {
    **{ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.FloorDiv: "sdiv", ast.Mod: "srem"},
    **{ast.BitAnd: "and", ast.BitOr: "or", ast.LShift: "shl", ast.RShift: "ashr"},
}
_COMPARISONS = {ast.Eq: "eq", ast.NotEq: "ne", ast.Lt: "slt", ast.LtE: "sle", ast.Gt: "sgt", ast.GtE: "sge"}
_CONVERSIONS = {
    "int32": ["trunc i64 {} to i32", "sext i32 {} to i64"],
    "fp32": ["bitcast i64 {} to double", "fptrunc double {} to float", "bitcast float {} to i32", "zext i32 {} to i64"],
}


class _Function:
    """The LLVM IR of one function. All but the entry take `imports` as a hidden first parameter."""

    def __init__(self, node: ast.FunctionDef, scope: dict[str, Any], imports: list[str], is_entry: bool) -> None:
        self.scope, self.imports = scope, imports
        self.slots: list[str] = []
        self.lines: list[str] = []
        self.variables: dict[str, str] = {}
        self.takes_much_stack = False
        self.types = {parameter.arg: parameter.annotation for parameter in node.args.args}
        names = ["imports"] * (not is_entry) + [*self.types]
        for name in names:
            self.store(f"%{name}", self.variable(name))
        self.block(node.body)
        head = f"define {'' if is_entry else 'internal'} i64 @{node.name}({', '.join(f'i64 %{x}' for x in names)})"
        head += " noinline" * self.takes_much_stack  # or its callers would hold that memory too
        self.text = "\n".join([f"{head} {_ATTRIBUTES} {{", *self.slots, *self.lines, "unreachable }"])

    def emit(self, instruction: str) -> str:
        self.lines.append(f"%v.{len(self.lines)} = {instruction}")
        return f"%v.{len(self.lines) - 1}"

    def slot(self, kind: str = "i64") -> str:
        self.slots.append(f"%s.{len(self.slots)} = alloca {kind}")
        return f"%s.{len(self.slots) - 1}"

    def variable(self, name: str) -> str:
        return self.variables.get(name) or self.variables.setdefault(name, self.slot())

    def load(self, place: str) -> str:
        return self.emit(f"load i64, ptr {place}, align 1")

    def store(self, value: str, place: str) -> None:
        self.lines.append(f"store i64 {value}, ptr {place}, align 1")

    def word_at(self, base: str, index: Any) -> str:
        return self.emit(f"getelementptr i64, ptr {self.emit(f'inttoptr i64 {base} to ptr')}, i64 {index}")

    def compare(self, predicate: str, left: str, right: str) -> str:
        return self.emit(f"zext i1 {self.emit(f'icmp {predicate} i64 {left}, {right}')} to i64")

    def branch(self, condition: str, then: Callable[[], Any], otherwise: Callable[[], Any] = tuple) -> None:
        flag = self.emit(f"icmp ne i64 {condition}, 0")
        label = flag[1:]
        self.lines += f"br i1 {flag}, label %{label}.then, label %{label}.else", f"{label}.then:"
        then()
        self.lines += f"br label %{label}.end", f"{label}.else:"
        otherwise()
        self.lines += f"br label %{label}.end", f"{label}.end:"

    def jump(self, terminator: str) -> None:
        self.lines += terminator, f"dead.{len(self.lines)}:"

    def loop(self, condition: Callable[[], str], body: Callable[[], Any]) -> None:
        label = f"loop.{len(self.lines)}"

        def iteration() -> None:
            body()
            self.jump(f"br label %{label}")

        self.lines += f"br label %{label}", f"{label}:"
        self.branch(condition(), iteration)

    def block(self, statements: list[ast.stmt]) -> None:
        for statement in statements:
            self.statement(statement)

    def statement(self, node: ast.stmt) -> None:
        match node:
            case ast.Global() | ast.Expr(ast.Constant()):
                pass
            case ast.Expr(value):
                self.value(value)
            case ast.Assign(targets, value):
                word = self.value(value)
                for target in targets:
                    self.store(word, self.place(target))
            case ast.AnnAssign(ast.Name(name), annotation, value):
                self.types[name] = annotation
                if value:
                    self.store(self.value(value), self.variable(name))
            case ast.AugAssign(target, operator, value):
                self.store(self.value(ast.BinOp(target, operator, value)), self.place(target))
            case ast.Return(ast.expr() as value):
                self.jump(f"ret i64 {self.value(value)}")
            case ast.If(test, body, otherwise):
                self.branch(self.value(test), lambda: self.block(body), lambda: self.block(otherwise))
            case ast.While(test, body, []):
                self.loop(lambda: self.value(test), lambda: self.block(body))
            case ast.For(ast.Name(name), ast.Call(ast.Name("range"), bounds), body, []):
                self.count(self.variable(name), [*map(self.value, bounds)], body)
            case _:
                raise NotImplementedError(f"line {node.lineno}: this statement is not compiled for the host")

    def count(self, counter: str, bounds: list[str], body: list[ast.stmt]) -> None:
        start, stop, step = (["0"] * (len(bounds) == 1) + bounds + ["1"])[:3]

        def iteration() -> None:
            self.block(body)
            self.store(self.emit(f"add i64 {self.load(counter)}, {step}"), counter)

        self.store(start, counter)
        self.loop(lambda: self.compare("slt", self.load(counter), stop), iteration)

    def place(self, node: ast.expr) -> str:
        match node:
            case ast.Name(name):
                return self.variable(name)
            case ast.Subscript(base, index):
                return self.word_at(self.value(base), self.value(index))
            case ast.Attribute(ast.Name("c"), symbol):
                self.imports += [symbol] * (symbol not in self.imports)
                return self.word_at(self.load(self.variables["imports"]), self.imports.index(symbol))
            case ast.Attribute(ast.Name(name) as base, field):
                return self.word_at(self.value(base), self.scope[self.types[name].id]._fields.index(field))  # type: ignore[union-attr]
        raise NotImplementedError(f"line {node.lineno}: this expression is not compiled for the host")

    def value(self, node: ast.expr) -> str:
        match node:
            case ast.Constant(int(number)):
                return f"{number:d}"
            case ast.Name(name) if name not in self.variables:
                return f"{self.scope[name]:d}"
            case ast.BinOp(left, operator, right):
                return self.emit(f"{_OPERATORS[type(operator)]} i64 {self.value(left)}, {self.value(right)}")
            case ast.Compare(left, [operator], [right]):
                return self.compare(_COMPARISONS[type(operator)], self.value(left), self.value(right))
            case ast.UnaryOp(ast.Not(), operand):
                return self.compare("eq", self.value(operand), "0")
            case ast.UnaryOp(ast.USub() | ast.Invert() as operator, operand):
                return self.emit(f"sub i64 {-isinstance(operator, ast.Invert)}, {self.value(operand)}")
            case ast.BoolOp(operator, [first, *others]):
                word, rest = self.value(first), ast.BoolOp(operator, others) if others[1:] else others[0]
                return self.choose(word, rest, word) if isinstance(operator, ast.And) else self.choose(word, word, rest)
            case ast.IfExp(test, then, otherwise):
                return self.choose(self.value(test), then, otherwise)
            case ast.Call(callee, arguments, []):
                return self.call(callee, arguments)
        return self.load(self.place(node))

    def choose(self, condition: str, then: ast.expr | str, otherwise: ast.expr | str) -> str:
        result = self.slot()

        def arm(source: ast.expr | str) -> Callable[[], None]:
            return lambda: self.store(source if isinstance(source, str) else self.value(source), result)

        self.branch(condition, arm(then), arm(otherwise))
        return self.load(result)

    def call(self, callee: ast.expr, arguments: list[ast.expr]) -> str:
        name = callee.id if isinstance(callee, ast.Name) and callee.id not in self.variables else None
        if name == "stack":
            scope = self.scope | {"sizeof": _sizeof}
            size = eval(compile(ast.Expression(arguments[0]), "<stack>", "eval"), scope)
            self.takes_much_stack |= size > 1024
            return self.emit(f"ptrtoint ptr {self.slot(f'[{size} x i8], align {128 if size > 128 else 8}')} to i64")
        if name == "sizeof":
            return str(_sizeof(self.scope[arguments[0].id]))  # type: ignore[attr-defined]
        words = [*map(self.value, arguments)]
        if name in _CONVERSIONS:
            for step in _CONVERSIONS[name]:
                words = [self.emit(step.format(*words))]
            return words[0]
        if name:
            target, words = f"@{name}", [self.load(self.variables["imports"]), *words]
        else:
            target = self.emit(f"inttoptr i64 {self.value(callee)} to ptr")
        return self.emit(f"call i64 {target}({', '.join(f'i64 {word}' for word in words)})")


def _sizeof(fields: Any) -> int:
    return 8 * len(fields._fields)


def compile_module(source: str, scope: dict[str, Any]) -> Code | None:
    """The first function is the entry, and `scope` has the globals. Gives None if the code would need a linker."""
    nodes = [node for node in ast.parse(source).body if isinstance(node, ast.FunctionDef)]
    entry, imports = nodes[0].name, list[str]()
    text = "\n".join(_Function(node, scope, imports, node.name == entry).text for node in nodes)
    job = toolchain.Job(text, entry, TRIPLE, "x86-64", emit=("object",))
    sections = elf.read_sections(toolchain.run(job).object)
    code, table = elf.named(sections, ".text"), elf.named(sections, ".symtab")
    if not code or not table or elf.named(sections, ".rela.text"):
        return None
    start = next(symbol.value for symbol in elf.read_symbols(sections, table) if symbol.name == entry)
    return Code(bytes(code.data), start, (*imports,))
