"""What is known of a tile along each axis: runs of consecutive values, runs of equal values, and alignment.

A run of length n starts at a multiple of n, and all lengths are powers of two. Arithmetic wraps around, so a run of
consecutive values is taken modulo 2**32 at most; as far as it is also aligned, it cannot wrap.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from gluon.core.dtypes import DType, PointerType
from gluon.ir import ops
from gluon.ir.declare import OpKind, Trait
from gluon.ir.nodes import Function, Module, Op, Value
from gluon.ir.ops import constant_of
from gluon.ir.types import TensorType, element
from gluon.layouts import gf2
from gluon.layouts.linear import dim_shift, padded_shape
from gluon.passes.analysis import signs
from gluon.passes.analysis.dataflow import Analysis
from gluon.passes.analysis.integers import FOLDS, fold
from gluon.passes.analysis.signs import Natural, Sign

ANY = 1 << 32  # the divisibility of zero


class AxisInfo(NamedTuple):
    """A scalar counts as a tile of one element. `divisibility` is that of the first value of each contiguous run."""

    contiguity: tuple[int, ...]
    divisibility: tuple[int, ...]  # in bytes for pointers
    constancy: tuple[int, ...]
    constant: int | None = None
    sign: Sign = signs.UNKNOWN

    @property
    def natural(self) -> bool:
        """Whether no element is negative, unless a sum or a product of indices has overflowed."""
        return self.sign.natural >= Natural.BARRING_OVERFLOW


class Axis(NamedTuple):
    """One dimension of an `AxisInfo`. `unit` is the step between consecutive values: 1, or the bytes of a pointee."""

    contiguity: int
    divisibility: int
    constancy: int
    unit: int

    def starts(self, run: int) -> int:
        """What divides the first value of every run of this length."""
        return self.divisibility if run >= self.contiguity else min(self.divisibility, run * self.unit)

    @property
    def aligned(self) -> int:
        """The length of the contiguous runs whose values differ only in their low bits."""
        return max(min(self.contiguity, self.divisibility // self.unit), 1)


Found = tuple[int, int, int]  # contiguity, divisibility, constancy


def _low_bit(number: int) -> int:
    return min(number & -number, ANY) if number else ANY


def _unit(type: Any) -> int:
    dtype = type.dtype if isinstance(type, TensorType) else type
    return max(dtype.element_ty.itemsize, 1) if isinstance(dtype, PointerType) else 1


def _extents(type: Any) -> tuple[int, ...]:
    """The longest runs that tile each dimension."""
    return tuple([extent & -extent for extent in type.shape]) if isinstance(type, TensorType) else (1,)


def _axes(info: AxisInfo, type: Any) -> list[Axis]:
    unit = _unit(type)
    return [Axis(c, d, k, unit) for c, d, k in zip(info.contiguity, info.divisibility, info.constancy)]


def _info(found: list[Found], constant: int | None = None, sign: Sign = signs.UNKNOWN) -> AxisInfo:
    contiguity, divisibility, constancy = zip(*found)
    return AxisInfo(contiguity, divisibility, constancy, constant, sign)


def _uniform(type: Any, divisibility: int, constant: int | None, sign: Sign) -> AxisInfo:
    extents = _extents(type)
    return AxisInfo((1,) * len(extents), (divisibility,) * len(extents), extents, constant, sign)


def _every(info: AxisInfo, type: Any) -> int:
    """What divides every element."""
    return min(axis.starts(1) for axis in _axes(info, type))


# Elementwise rules, for one dimension. `b` is the second operand's constant, if any.


def _add(x: Axis, y: Axis, b: int | None) -> Found:
    run = max(min(x.contiguity, y.constancy), min(x.constancy, y.contiguity))
    return run, min(x.starts(run), y.starts(run) * x.unit), min(x.constancy, y.constancy)


def _subtract(x: Axis, y: Axis, b: int | None) -> Found:
    run = min(x.contiguity, y.constancy)
    return run, min(x.starts(run), y.starts(run)), min(x.constancy, y.constancy)


def _multiply(x: Axis, y: Axis, b: int | None) -> Found:
    return 1, min(x.starts(1) * y.starts(1), ANY), min(x.constancy, y.constancy)


def _shift_left(x: Axis, y: Axis, b: int | None) -> Found:
    return 1, min(x.starts(1) << (b & 63 if b else 0), ANY), min(x.constancy, y.constancy)


def _within(x: Axis, y: Axis) -> int:
    """The length of runs of `x` that step over no multiple of `y`, which is constant along them."""
    return min(x.aligned, y.constancy, y.starts(1))


def _divide(x: Axis, y: Axis, b: int | None) -> Found:
    exact = x.starts(1) // b if b and gf2.is_power_of_two(b) else 1
    return 1, max(exact, 1), max(min(x.constancy, y.constancy), _within(x, y))


def _shift_right(x: Axis, y: Axis, b: int | None) -> Found:
    if b is None or not 0 <= b < 64:
        return 1, 1, min(x.constancy, y.constancy)
    return 1, max(x.starts(1) >> b, 1), max(x.constancy, min(x.aligned, 1 << b))


def _remainder(x: Axis, y: Axis, b: int | None) -> Found:
    run = _within(x, y)
    return run, min(x.starts(run), y.starts(1)), min(x.constancy, y.constancy)


def _and(x: Axis, y: Axis, b: int | None) -> Found:
    if b is not None and (run := min(x.aligned, _low_bit(b + 1))) > 1:
        return run, x.starts(run), 1
    return 1, max(x.starts(1), y.starts(1)), max(min(x.constancy, y.constancy), _within(x, y), _within(y, x))


def _flip_bits(x: Axis, y: Axis, b: int | None) -> Found:
    run = max(_within(x, y), _within(y, x))
    return run, min(x.starts(run), y.starts(run)), min(x.constancy, y.constancy)


def _extreme(x: Axis, y: Axis, b: int | None) -> Found:
    run = min(x.aligned, y.aligned)
    return run, min(x.starts(run), y.starts(run)), min(x.constancy, y.constancy)


def _either(x: Axis, y: Axis, constancy: int) -> Found:
    run = min(x.contiguity, y.contiguity, constancy)
    return run, min(x.starts(run), y.starts(run)), min(x.constancy, y.constancy, constancy)


_BINARY: dict[OpKind, Callable[[Axis, Axis, int | None], Found]] = {
    ops.addi: _add,
    ops.subi: _subtract,
    ops.muli: _multiply,
    ops.shli: _shift_left,
    ops.andi: _and,
    **dict.fromkeys((ops.divsi, ops.divui), _divide),
    **dict.fromkeys((ops.remsi, ops.remui), _remainder),
    **dict.fromkeys((ops.shrsi, ops.shrui), _shift_right),
    **dict.fromkeys((ops.ori, ops.xori), _flip_bits),
    **dict.fromkeys((ops.minsi, ops.minui, ops.maxsi, ops.maxui), _extreme),
}


def _needs(op: Op) -> Natural:
    """How sure a dividend must be to keep its runs. `i % n` wraps an index round, so it is nearly always natural."""
    return Natural.LIKELY if op.kind is ops.remsi else Natural.BARRING_OVERFLOW


def assumes_natural(op: Op, a: AxisInfo, b: AxisInfo) -> bool:
    """Signed division rounds toward zero, so it keeps runs together only where they are not negative.

    Where that is likely but not proven, the analysis takes it to be so, and the lowering checks it.
    """
    if op.kind not in (ops.divsi, ops.remsi) or not _needs(op) <= a.sign.natural < Natural.PROVEN or b.constant == 1:
        return False
    return any(_within(x, y) > 1 for x, y in zip(_axes(a, op.result.type), _axes(b, op.result.type)))


def _binary(op: Op, a: AxisInfo, b: AxisInfo) -> AxisInfo:
    kind, type = op.kind, op.result.type
    if kind.traits & Trait.COMMUTATIVE and a.constant is not None:
        a, b = b, a
    if b.constant == 1 and kind in (ops.muli, ops.divsi, ops.divui):
        return a
    xs, ys, sign = _axes(a, type), _axes(b, type), a.sign
    if kind in (ops.divsi, ops.remsi):
        if assumes_natural(op, a, b):
            sign = sign._replace(natural=Natural.PROVEN)
        elif sign.natural is not Natural.PROVEN:
            xs = [Axis(1, x.starts(1), x.constancy, 1) for x in xs]
    found = [_BINARY[kind](x, y, b.constant) for x, y in zip(xs, ys)]
    return _info(found, None, signs.binary(op, sign, b.sign, b.constant))


def _resized(info: AxisInfo, source: DType, most: int, sign: Sign) -> AxisInfo:
    """After a change of width. A narrow run may wrap around where it is not aligned."""
    found = []
    for x in _axes(info, source):
        run = min(x.contiguity if source.primitive_bitwidth >= 32 else x.aligned, most)
        found.append((run, x.starts(run), x.constancy))
    return _info(found, None, sign)


def _resize(op: Op, a: AxisInfo) -> AxisInfo:
    source, bits = element(op.operands[0].type), element(op.result.type).primitive_bitwidth
    return _resized(a, source, 1 << bits - 1, signs.resized(op, a.sign))


def _add_pointer(op: Op, a: AxisInfo, b: AxisInfo) -> AxisInfo:
    offset = element(op.operands[1].type)
    ys = _axes(b if offset.primitive_bitwidth >= 32 else _resized(b, offset, ANY, signs.UNKNOWN), offset)
    return _info([_add(x, y, None) for x, y in zip(_axes(a, op.result.type), ys)])


def _reinterpret(op: Op, a: AxisInfo) -> AxisInfo:
    source, result = element(op.operands[0].type), element(op.result.type)
    if source.is_floating() or result.is_floating():
        return _elementwise(op, [a])
    if _unit(source) == _unit(result):
        return AxisInfo(*a[:3])
    return _info([(1, x.starts(1), x.constancy) for x in _axes(a, source)])


def _compare(op: Op, a: AxisInfo, b: AxisInfo) -> AxisInfo:
    relation, type = op.attrs["predicate"][-2:], op.operands[0].type

    def steady(x: Axis, y: Axis, bound: int | None, strict: bool) -> int:
        """For `x < y` or its negation; otherwise for `x <= y`, which is `x < y + 1`."""
        return _within(x, y) if strict else 1 if bound is None else min(x.aligned, _low_bit(bound + 1))

    found = []
    for x, y in zip(_axes(a, type), _axes(b, type)):
        run = max(min(x.constancy, y.constancy), min(x.aligned, y.aligned))
        if relation not in ("eq", "ne"):
            strict = relation in ("lt", "ge")
            run = max(run, steady(x, y, b.constant, strict), steady(y, x, a.constant, not strict))
        found.append((1, 1, run))
    return _info(found)


def _select(op: Op, condition: AxisInfo, a: AxisInfo, b: AxisInfo) -> AxisInfo:
    if condition.constant is not None:
        return a if condition.constant else b
    per_element = isinstance(op.operands[0].type, TensorType)
    return _merge(op.result.type, a, b, condition.constancy if per_element else _extents(op.result.type))


def _merge(type: Any, a: AxisInfo, b: AxisInfo, constancy: tuple[int, ...]) -> AxisInfo:
    found = [_either(x, y, run) for x, y, run in zip(_axes(a, type), _axes(b, type), constancy)]
    return _info(found, a.constant if a.constant == b.constant else None, signs.either(a.sign, b.sign))


def _elementwise(op: Op, operands: list[AxisInfo]) -> AxisInfo:
    """Equal operands give equal results."""
    ones = (1,) * len(operands[0].constancy)
    return AxisInfo(ones, ones, tuple(map(min, zip(*[info.constancy for info in operands]))))


# Rules for shapes


def _range(op: Op) -> AxisInfo:
    start, (run,), (extent,) = op.attrs["start"], _extents(op.result.type), op.result.type.shape
    return AxisInfo(
        (run,),
        (min(_low_bit(start), ANY if run == extent else run),),
        (1,),
        None,
        signs.up_to(start + extent - 1 if start >= 0 else -1),
    )


def _rows(info: AxisInfo) -> list[Found]:
    return list(zip(*info[:3]))


def _expand(op: Op, a: AxisInfo) -> AxisInfo:
    found = _rows(a)
    found.insert(op.attrs["axis"], (1, _every(a, op.result.type), 1))
    return _info(found, *a[3:])


def _broadcast(op: Op, a: AxisInfo) -> AxisInfo:
    sizes = zip(op.operands[0].type.shape, _extents(op.result.type), a.constancy)
    return a._replace(constancy=tuple([new if old == 1 else run for old, new, run in sizes]))


def _slice(op: Op, a: AxisInfo) -> AxisInfo:
    """Runs survive as far as the slice starts and ends on them."""
    axis, found = op.attrs["axis"], _rows(a)
    x = _axes(a, op.result.type)[axis]
    most = min(_low_bit(op.attrs["start"]), _extents(op.result.type)[axis]) if op.attrs["step"] == 1 else 1
    run = min(x.contiguity, most)
    found[axis] = run, x.starts(run), min(x.constancy, most)
    return _info(found, *a[3:])


def _join(op: Op, a: AxisInfo, b: AxisInfo) -> AxisInfo:
    type = op.operands[0].type
    both = _merge(type, a, b, _extents(type))
    return _info([*_rows(both), (1, _every(both, type), 1 + (op.operands[0] is op.operands[1]))], *both[3:])


def _reshape(op: Op, a: AxisInfo) -> AxisInfo:
    """Follows the bits of the flat index."""
    source, old, new = op.operands[0].type, op.operands[0].type.shape, op.result.type.shape
    every = _every(a, source)
    if op.attrs["allow_reorder"] or old != padded_shape(old):
        return _info([(1, every, 1)] * len(new), *a[3:])
    ignored = sum(run - 1 << dim_shift(old, dim) for dim, run in enumerate(a.constancy))
    runs = {dim_shift(old, dim): x for dim, x in enumerate(_axes(a, source)) if x.contiguity > 1}
    found = []
    for dim, extent in enumerate(new):
        shift = dim_shift(new, dim)
        run = min(runs[shift].contiguity, extent) if shift in runs else 1
        found.append((run, runs[shift].starts(run) if run > 1 else every, min(_low_bit(~(ignored >> shift)), extent)))
    return _info(found, *a[3:])


_RULES: dict[OpKind, Callable[..., AxisInfo]] = {
    **dict.fromkeys(_BINARY, _binary),
    **dict.fromkeys((ops.extsi, ops.extui, ops.trunci), _resize),
    **dict.fromkeys((ops.bitcast, ops.int_to_ptr, ops.ptr_to_int), _reinterpret),
    **dict.fromkeys((ops.convert_layout, ops.set_auto_layout), lambda op, a: a),
    **dict.fromkeys(
        (ops.program_id, ops.num_programs), lambda op: AxisInfo((1,), (1,), (1,), None, signs.unbounded(op.result.type))
    ),
    ops.addptr: _add_pointer,
    ops.cmpi: _compare,
    ops.select: _select,
    ops.make_range: _range,
    ops.splat: lambda op, a: _uniform(op.result.type, a.divisibility[0], *a[3:]),
    ops.unsplat: lambda op, a: _uniform(op.result.type, min(a.divisibility), *a[3:]),
    ops.expand_dims: _expand,
    ops.broadcast: _broadcast,
    ops.trans: lambda op, a: _info([_rows(a)[dim] for dim in op.attrs["order"]], *a[3:]),
    ops.reshape: _reshape,
    ops.slice_: _slice,
    ops.join: _join,
    ops.split: lambda op, a: _info(_rows(a)[:-1], *a[3:]),
}


def _hinted(info: AxisInfo, tags: Mapping[str, Any], type: Any) -> AxisInfo:
    """A hint is one number, or one for each dimension. It adds to what is known and takes nothing away."""
    extents = _extents(type)
    for name in ("contiguity", "divisibility", "constancy"):
        hint = tags.get(f"tt.{name}")
        if hint is not None:
            hints = (hint,) * len(extents) if isinstance(hint, int) else tuple(hint)
            limits = (ANY,) * len(extents) if name == "divisibility" else extents
            if len(hints) == len(extents):
                known = [
                    max(old, min(_low_bit(new), most)) for old, new, most in zip(getattr(info, name), hints, limits)
                ]
                info = info._replace(**{name: tuple(known)})  # type: ignore[arg-type]
    return info


def _assumed_natural(function: Function) -> set[Value]:
    """The values that a `gl.assume(x >= 0)` outside all control flow vouches for."""
    found = set()
    for op in function.body.ops:
        test = op.operands[0].op if op.kind is ops.assume else None
        if test is not None and test.kind is ops.cmpi and test.attrs["predicate"] in ("sge", "sgt", "sle", "slt"):
            value, bound = test.operands if test.attrs["predicate"][1] == "g" else reversed(test.operands)
            if (number := constant_of(bound)) is not None and number >= 0:
                found.add(value)
    return found


class Axes(Analysis[AxisInfo]):
    def __init__(self, function: Function) -> None:
        super().__init__()
        self.arg_tags = function.arg_tags
        self.assumed = _assumed_natural(function)

    def _assumed(self, value: Value, sign: Sign) -> Sign:
        return signs.unbounded(value.type) if value in self.assumed and sign.natural is not Natural.PROVEN else sign

    def unknown(self, value: Value) -> AxisInfo:
        ones = (1,) * (value.type.rank if isinstance(value.type, TensorType) else 1)
        info = AxisInfo(ones, ones, ones, None, self._assumed(value, signs.UNKNOWN))
        return _hinted(info, self.arg_tags[value], value.type) if value in self.arg_tags else info

    def transfer(self, op: Op, operands: list[AxisInfo]) -> AxisInfo:
        kind, result, number = op.kind, op.results[0], None
        if kind is ops.constant:
            if not element(result.type).is_int():
                return _uniform(result.type, 1, None, signs.UNKNOWN)
            number = int(op.attrs["value"])
        elif kind in FOLDS and operands[0].constant is not None and operands[-1].constant is not None:
            number = fold(op, [info.constant for info in operands])  # type: ignore[misc]
        if number is not None:
            return _uniform(result.type, _low_bit(number), number, signs.up_to(number))
        if kind in _RULES:
            info = _RULES[kind](op, *operands)
            return info._replace(sign=self._assumed(result, info.sign)) if result in self.assumed else info
        plain = kind.pure and not op.regions and "pure" not in op.attrs  # inline assembly may read the lane's number
        if kind.traits & Trait.SAME_RESULTS and (plain or (kind is ops.load and not op.attrs["volatile"])):
            return _elementwise(op, operands)._replace(sign=self._assumed(result, signs.UNKNOWN))
        return self.unknown(result)

    def join(self, value: Value, a: AxisInfo, b: AxisInfo) -> AxisInfo:
        return a if a == b else _merge(value.type, a, b, _extents(value.type))

    def widen(self, value: Value, old: AxisInfo, new: AxisInfo) -> AxisInfo:
        joined = self.join(value, old, new)
        if not joined.sign.natural:
            return joined
        return joined._replace(sign=signs.widened(old.sign, new.sign, element(value.type)))

    def counter(self, value: Value, lower: AxisInfo, upper: AxisInfo, step: AxisInfo) -> AxisInfo:
        sign = signs.counter(lower.sign, upper.sign, value.type)
        return AxisInfo((1,), min(lower.divisibility, step.divisibility), (1,), None, sign)

    def refine(self, op: Op, fact: AxisInfo) -> AxisInfo:
        return _hinted(fact, op.tags or {}, op.result.type)


def analyze_axes(module: Module) -> dict[Value, AxisInfo]:
    found: dict[Value, AxisInfo] = {}
    for function in module.functions.values():
        found |= Axes(function).run(function)
    return found


def run_alignment(type: Any, info: AxisInfo, dim: int, run: int) -> int:
    """What divides the first value of every run of this length, in elements."""
    return _axes(info, type)[dim].starts(run) // _unit(type)


def aligned_run(type: Any, info: AxisInfo, dim: int) -> int:
    """How many elements along `dim` one access can take."""
    return _axes(info, type)[dim].aligned
