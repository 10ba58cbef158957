"""Turns plain loads and stores into buffer instructions, which take half the address registers and no branch.

A buffer's offsets are unsigned and reach 2 GiB. So the array must lie within 2 GiB, the offsets must not be negative,
and either the base cannot be below the argument, or the offsets are too small to reach far from it.
An offset that has overflowed is outside the buffer, where the emulator reports it.

Where the compiler makes the schedule, a masked load with offsets of unknown sign takes a buffer of 4 GiB, centred
on the argument. That costs an addition for each instruction, which is less than a branch.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial, reduce

from gluon.amd import ops as amd
from gluon.amd.plans.widths import WIDTH, width_of
from gluon.amd.targets import AmdTarget
from gluon.core.dtypes import DType, int32, int64
from gluon.ir import ops
from gluon.ir.backend import Options, Site
from gluon.ir.builder import Builder
from gluon.ir.declare import Trait
from gluon.ir.nodes import Block, Module, Op, Value
from gluon.ir.ops import constant_of
from gluon.ir.queries import rearranges
from gluon.ir.rewrite import Rewriter, handed, set_handed
from gluon.ir.tags import POINTER_RANGE
from gluon.ir.types import TensorType, element, like
from gluon.ir.verify import function_site
from gluon.layouts import gf2
from gluon.passes.analysis.axis import Axes, AxisInfo
from gluon.passes.cleanup.dead_code import sweep_dead

_REACH = 1 << 31
_DEEPEST = 12  # of the expressions that are searched for a bound


@dataclass(frozen=True)
class _Split:
    """Pointers into one argument's array, as `base + offsets`."""

    argument: Value
    base: Value
    offsets: Value | None = None
    is_ahead: bool = True  # the base is not below the argument
    bound: int = 0  # of the offsets
    is_signed: bool = False  # the offsets may be negative
    is_near: bool = True  # no step of 64 bits and unknown sign has been taken, which might lead to another array

    @property
    def is_in_reach(self) -> bool:
        return not self.is_signed and (self.is_ahead or self.bound * self.base.type.element_ty.itemsize < _REACH)


def _bound(value: Value, depth: int = _DEEPEST) -> int:
    """No element exceeds this, and none is negative unless it is `_REACH` or more."""
    op = value.op
    if op is None or not depth:
        return _REACH
    if op.kind is ops.make_range:
        return op.attrs["end"] if op.attrs["start"] >= 0 else _REACH
    if op.kind is ops.constant:
        return op.attrs["value"] if op.attrs["value"] >= 0 else _REACH
    if op.kind.traits & Trait.MOVES or op.kind is ops.extsi:
        return _bound(op.operands[0], depth - 1)
    if op.kind in (ops.addi, ops.muli):
        a, b = (_bound(operand, depth - 1) for operand in op.operands)
        return a + b if op.kind is ops.addi else a * b
    return _REACH


def _is_uniform(value: Value) -> bool:
    return isinstance(value.type, DType) or (value.op is not None and value.op.kind in (ops.splat, ops.constant))


class _Splitter(Rewriter):
    def __init__(self, site: Site, axis: dict[Value, AxisInfo], splits: dict[Value, _Split], centres: bool) -> None:
        super().__init__()
        self.target, self.axis, self.splits, self.centres = site.target, axis, splits, centres
        self.b = Builder(Block(), site)

    def run(self, block: Block) -> None:
        """Whatever this builds in vain is dead code."""
        with self.b.inside(block):
            for op in self.over(block):
                self.b.location, self.b.tags = op.location, None
                if op.kind is ops.for_:
                    self._loop(op)
                elif op.kind in (ops.if_, ops.while_):
                    for region in op.regions:
                        self.run(region)
                elif op.operands and (split := self.splits.get(op.operands[0])):
                    self._follow(op, split)

    def _follow(self, op: Op, split: _Split) -> None:
        found: _Split | None = None
        if op.kind is ops.addptr:
            found = self._moved(split, op["offset"])
        elif op.kind is ops.splat or (rearranges(op) and not split.offsets):
            found = split
        elif rearranges(op):
            offsets = self.b(op.kind, split.offsets, result=like(op.result.type, int32), **op.attrs)
            found = replace(split, offsets=offsets)
        elif op.kind in (ops.load, ops.store) and split.offsets and split.is_in_reach:
            self._access(op, split)
        elif op.kind is ops.load and op["mask"] and split.offsets and split.is_near and self.centres:
            self._access(op, self._from_argument(split))
            amd.CENTRED[op] = True
        if found:
            self.splits[op.result] = found

    def _moved(self, split: _Split, step: Value) -> _Split | None:
        if element(step.type).primitive_bitwidth < 32:
            return None
        b, uniform, rest = self.b, *self._terms(step)
        is_signed = rest is not None and not self.axis[rest].natural
        if is_signed and not self.centres:
            return None
        is_near = split.is_near and self._is_short(step)
        split = replace(split, is_signed=split.is_signed or is_signed, is_near=is_near)
        if uniform:  # they are added at their own width, at which the sum may wrap
            total = reduce(partial(b, ops.addi), map(self._scalar, uniform))
            is_ahead = split.is_ahead and len(uniform) == 1 and self.axis[uniform[0]].natural
            split = replace(split, base=b(ops.addptr, split.base, total), is_ahead=is_ahead)
        if rest:
            narrow = rest if element(rest.type).primitive_bitwidth == 32 else b(ops.trunci, rest, to=int32)
            offsets = b(ops.addi, split.offsets, narrow) if split.offsets else narrow
            split = replace(split, offsets=offsets, bound=split.bound + _bound(rest))
        return split

    def _is_short(self, step: Value) -> bool:
        return element(step.type).primitive_bitwidth == 32 or self.axis[step].natural

    def _from_argument(self, split: _Split) -> _Split:
        """The sum wraps, but an element of the array is less than 2 GiB away."""
        b, offsets = self.b, split.offsets
        assert offsets is not None
        if split.base is not split.argument:
            here, start = (b(ops.ptr_to_int, pointer, to=int64) for pointer in (split.base, split.argument))
            shift = b.constant(gf2.log2(split.base.type.element_ty.itemsize), int32)
            distance = b(ops.shrsi, b(ops.trunci, b(ops.subi, here, start), to=int32), shift)
            offsets = b(ops.addi, offsets, b(ops.splat, distance, result=offsets.type))
        return replace(split, base=split.argument, offsets=offsets)

    def _terms(self, step: Value) -> tuple[list[Value], Value | None]:
        """The terms that go into the base, and the rest."""
        uniform: list[Value] = []
        while not _is_uniform(step):
            if self.axis[step].natural or step.op is None or step.op.kind is not ops.addi:
                return uniform, step
            other, term = sorted(step.op.operands, key=_is_uniform)
            if not _is_uniform(term):
                return uniform, step
            uniform.append(term)
            step = other
        return [*uniform, step], None

    def _scalar(self, uniform: Value) -> Value:
        if not isinstance(uniform.type, TensorType) or uniform.op is None:
            return uniform
        number = constant_of(uniform)
        return uniform.op.operands[0] if number is None else self.b.constant(number, uniform.type.dtype)

    def _loop(self, loop: Op) -> None:
        """Pointers that all take the same steps keep their offsets, and only their base is carried."""
        (body,), followed = loop.regions, []
        for init, arg, end, result in zip(handed(loop), body.args[1:], handed(body.terminator), list(loop.results)):
            if (split := self.splits.get(init)) and (steps := _steps(arg, end)) is not None:
                is_ahead = split.is_ahead and all(self.axis[step].natural for step in steps)
                split = replace(split, is_near=split.is_near and all(map(self._is_short, steps)))
                body.args.append(Value(split.base.type))
                loop.results.append(Value(split.base.type, loop))
                self.splits[arg] = replace(split, base=body.args[-1], is_ahead=is_ahead)
                self.splits[result] = replace(split, base=loop.results[-1], is_ahead=is_ahead)
                followed.append((split.base, end))
        self.run(body)
        set_handed(loop, handed(loop) + [base for base, _ in followed])
        set_handed(body.terminator, handed(body.terminator) + [self.splits[end].base for _, end in followed])

    def _access(self, op: Op, split: _Split) -> None:
        if op.attrs.get("volatile") or (op.attrs["cache"] and "streaming_cache" not in self.target.features):
            return
        WIDTH[op] = width_of(op, self.axis)
        if op.kind is ops.load:
            kind, arguments = amd.buffer_load, [split.base, split.offsets, None, op["mask"], op["other"]]
        else:
            kind, arguments = amd.buffer_store, [op["value"], split.base, split.offsets, None, op["mask"]]
        op.kind, op.attrs = kind, {"cache": op.attrs["cache"]}
        op.set_arguments(arguments)


def _steps(start: Value, end: Value) -> list[Value] | None:
    """What is added on the way from one to the other, if that is the same for all elements."""
    steps = []
    while end is not start:
        if end.op is None or end.op.kind is not ops.addptr:
            return None
        end, step = end.op.operands
        if not _is_uniform(step) or element(step.type).primitive_bitwidth < 32:
            return None
        steps.append(step)
    return steps


def use_buffers(module: Module, target: AmdTarget, options: Options) -> None:
    function = module.entry
    if splits := {arg: _Split(arg, arg) for arg, tags in function.arg_tags.items() if POINTER_RANGE.name in tags}:
        site, axis = function_site(module, function, target), Axes(function).run(function)
        _Splitter(site, axis, splits, options.schedules).run(function.body)
        sweep_dead(function.body)
