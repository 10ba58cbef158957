"""Run-time loops: their bounds, and the variables that they carry."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Sequence
from functools import reduce
from typing import Any

from gluon.core.dtypes import int32, int64, uint32
from gluon.core.errors import CompilationError
from gluon.frontend.frames import Frame, Unavailable, Variable
from gluon.frontend.merging import Mismatch, conform, mismatch
from gluon.ir import ops
from gluon.ir.nodes import Value
from gluon.language import control
from gluon.language.arithmetic import compare, dtype_of, mul, promoted, sub, where
from gluon.language.casts import at_run_time, convert, operand
from gluon.language.values import describe, handles, known_value, rebuild, tensor


def assigned_names(node: Any) -> dict[str, None]:
    """The variables that a statement may assign, in order. Loop counters are not among them."""
    names = getattr(node, "assigned_names", None)
    if names is None:
        targets: Sequence[ast.expr | None] = node.targets if isinstance(node, ast.Assign) else []
        if isinstance(node, ast.With):
            targets = [item.optional_vars for item in node.items]
        elif isinstance(node, (ast.AugAssign, ast.AnnAssign)):
            targets = [node.target]
        names = dict.fromkeys(name for target in targets for name in _target_names(target))
        for inner in (*getattr(node, "body", ()), *getattr(node, "orelse", ())):
            names |= assigned_names(inner)
        node.assigned_names = names
    return names


def _target_names(target: ast.expr | None) -> Iterator[str]:
    if isinstance(target, ast.Name):
        yield target.id
    elif isinstance(target, (ast.Tuple, ast.List)):
        for part in target.elts:
            yield from _target_names(part)
    elif isinstance(target, (ast.Starred, ast.Subscript)):
        yield from _target_names(target.value)


class Carried:
    """The variables that exist before a loop and that its body assigns."""

    def __init__(self, frame: Frame, node: ast.For | ast.While) -> None:
        self.frame = frame
        self.node = node
        self.before = frame.variables
        counter = set(_target_names(node.target)) if isinstance(node, ast.For) else set()
        self.initial = {
            name: at_run_time(variable.value)
            for name in assigned_names(node)
            if (variable := self.before.get(name)) and variable.constexpr_at is None and name not in counter
            if type(variable.value) is not Unavailable
        }
        self.handles = handles(tuple(self.initial.values()))
        self.types = [handle.type for handle in self.handles]
        self._unchanged: set[int] = set()

    def _bind(self, values: Sequence[Value]) -> None:
        self.frame.variables = dict(self.before)
        for value, initial in zip(values, self.handles):
            value.name = initial.name
        new = iter(values)
        for name, initial in self.initial.items():
            self.frame.variables[name] = self.before[name]._replace(value=rebuild(initial, new))

    def enter(self, args: Sequence[Value]) -> None:
        self._args = args
        self._bind(args)

    def leave(self) -> list[Value]:
        """What the body hands to the next iteration."""
        frame, yielded = self.frame, []
        frame.at(self.node)
        for name, initial in self.initial.items():
            variable = frame.variables[name]
            if type(variable.value) is Unavailable:
                raise CompilationError(*variable.value)
            try:
                yielded += handles(conform(frame.builder, variable.value, initial))
            except Mismatch:
                sides = (
                    (f"before the loop, at {frame.quote(self.before[name].origin)}", initial),
                    ("after one iteration", variable.value),
                )
                error = mismatch(f"in the loop at {frame.quote(self.node)}, the variable `{name}`", *sides)
                raise error.at(frame.location(variable.origin)) from None
        self._unchanged = {index for index, pair in enumerate(zip(yielded, self._args)) if pair[0] is pair[1]}
        return yielded

    def finish(self, results: Sequence[Value]) -> None:
        inside = self.frame.variables
        self._bind([self.handles[i] if i in self._unchanged else result for i, result in enumerate(results)])
        for name in inside.keys() - self.before.keys():
            cause = f"`{name}` is not defined here: it only exists inside the loop at {self.frame.quote(self.node)}"
            self.frame.variables[name] = Variable(Unavailable(cause, "give it a value before the loop"), self.node)


class Bounds:
    """A Python range as an `scf.for`, which only counts up and compares with a sign."""

    def __init__(self, bounds: control.range) -> None:
        values = [operand(bound) for bound in (bounds.start, bounds.stop, bounds.step)]
        for value in values:
            if not dtype_of(value).is_int() or isinstance(value, tensor) and value.shape:
                raise CompilationError(f"the bounds of a loop must be integer scalars, not {describe(value)}")
        self.dtype = reduce(promoted, map(dtype_of, values), int32)
        self.counting = int64 if self.dtype is uint32 else self.dtype
        start, stop, step = (convert(value, self.counting) for value in values)
        self._sign = None
        known = known_value(values[2])
        if isinstance(known, tensor):
            if known.dtype.is_int_signed() and not _is_positive(known.handle):
                self._sign = where(compare("lt", step, 0), convert(-1, self.counting), convert(1, self.counting))
                start, stop, step = (mul(value, self._sign, False) for value in (start, stop, step))
        elif known < 0:
            self._sign = convert(-1, self.counting)
            start, stop, step = sub(0, start, False), sub(0, stop, False), convert(-known, self.counting)
        elif known == 0:
            raise CompilationError("the step of a loop cannot be zero")
        self.handles = start.handle, stop.handle, step.handle

    def counter(self, handle: Value) -> tensor:
        counted = tensor(handle, self.counting)
        return convert(counted if self._sign is None else mul(counted, self._sign, False), self.dtype)


def _is_positive(value: Value, depth: int = 4) -> bool:
    """Sees through the usual steps, such as `gl.num_programs(0) * BLOCK`."""
    op = value.op
    if op is None or not depth:
        return False
    if op.kind is ops.constant:
        return op.attrs["value"] > 0
    if op.kind in (ops.muli, ops.addi, ops.divsi, ops.extsi):
        return all(_is_positive(operand, depth - 1) for operand in op.operands)
    return op.kind is ops.num_programs
