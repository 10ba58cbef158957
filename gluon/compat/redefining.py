"""Makes a function from an edited syntax tree of another."""

from __future__ import annotations

import ast
import functools
import inspect
import textwrap
from types import CellType, CodeType, FunctionType
from typing import Any


def _inner_code(code: CodeType, name: str) -> CodeType:
    return [each for each in code.co_consts if isinstance(each, CodeType) and each.co_name == name][-1]


def definition_of(fn: Any) -> ast.FunctionDef | None:
    """With the lines of its file, or None for a lambda or a function without source."""
    try:
        lines, first = inspect.getsourcelines(fn)
        definition = ast.increment_lineno(ast.parse(textwrap.dedent("".join(lines))), first - 1).body[0]
    except (OSError, SyntaxError):
        return None
    return definition if isinstance(definition, ast.FunctionDef) else None


def redefine(fn: Any, definition: ast.FunctionDef, file: str, **more: Any) -> Any:
    """The result has the globals, closure, defaults and annotations of `fn`, and also sees the names in `more`."""
    cells = dict(zip(fn.__code__.co_freevars, fn.__closure__ or ())) | {k: CellType(v) for k, v in more.items()}
    module: Any = ast.parse(f"def scope({', '.join(cells)}): pass")
    own_name = [] if definition.name in cells else [ast.Global([definition.name])]  # not this definition
    module.body[0].body = [*own_name, definition]
    scope = _inner_code(compile(ast.fix_missing_locations(module), file, "exec"), "scope")
    code = _inner_code(scope, definition.name)
    new = FunctionType(code, fn.__globals__, None, fn.__defaults__, tuple(cells[name] for name in code.co_freevars))
    new.__kwdefaults__ = fn.__kwdefaults__
    for name in functools.WRAPPER_ASSIGNMENTS:
        setattr(new, name, getattr(fn, name))
    return new


def adopt_parameters(fn: Any, definition: ast.FunctionDef) -> None:
    """Gives `fn` the annotations and defaults that `definition` spells out."""
    args = definition.args
    fn.__annotations__ = {arg.arg: ast.unparse(arg.annotation) for arg in args.args if arg.annotation}
    fn.__defaults__ = tuple(eval(ast.unparse(default), fn.__globals__) for default in args.defaults) or None
