"""Questions about operations, and edits, that several passes share."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from gluon.core.location import Location
from gluon.ir import ops
from gluon.ir.backend import Site
from gluon.ir.declare import Effect, OpKind, Trait
from gluon.ir.nodes import Block, Op, Value
from gluon.ir.types import MemDescType, Type
from gluon.ir.verify import region_site

CONTROL = frozenset({ops.if_, ops.for_, ops.while_, ops.warp_specialize})
LOOPS = frozenset({ops.for_, ops.while_})
HINTS = ("tt.contiguity", "tt.divisibility", "tt.constancy")


def is_opaque(op: Op) -> bool:
    """Whether the author has declared effects that the kind alone does not have."""
    attrs = op.attrs
    return bool(attrs) and (attrs.get("pure") is False or attrs.get("volatile") is True)


def is_pure(op: Op) -> bool:
    """Whether the results depend on the operands alone, and nothing else happens."""
    return op.kind.pure and not op.regions and not is_opaque(op)


def has_hints(op: Op) -> bool:
    return op.tags is not None and any(hint in op.tags for hint in HINTS)


def effects(op: Op) -> Iterator[tuple[Value, Effect]]:
    """Each view of on-chip memory that `op` touches, and how."""
    kind = op.kind
    if kind.touches_memory:
        for parameter, operand in zip(kind.owners(op.segments), op.operands):
            if parameter.effect and isinstance(operand.type, MemDescType):
                yield operand, parameter.effect
    if kind.traits & Trait.ALLOCATES and op.operands:
        yield op.result, Effect.WRITE


def make(
    kind: OpKind, operands: list[Value], type: Type | None, location: Location, tags: Any = None, **attrs: Any
) -> Op:
    """An operation of fixed arity, unchecked."""
    return Op(kind, operands, None, attrs, [] if type is None else [type], [], location, tags)


def walk_sites(block: Block, site: Site) -> Iterator[tuple[Op, Site]]:
    """Like `Block.walk`, with the partition that runs each operation."""
    stack = [(iter(block.ops), site)]
    while stack:
        rest, site = stack[-1]
        for op in rest:
            yield op, site
            if op.regions:
                stack += [(iter(op.regions[i].ops), region_site(op, i, site)) for i in range(len(op.regions))][::-1]
                break
        else:
            stack.pop()


class Replacements(dict[Value, Value]):
    """Values that have given way to others, which may have given way in turn."""

    def resolve(self, value: Value) -> Value:
        final = value
        while final in self:
            final = self[final]
        while value is not final:
            self[value], value = final, self[value]
        return final

    def apply(self, op: Op) -> None:
        if not self.keys().isdisjoint(op.operands):
            op.operands = [self.resolve(operand) for operand in op.operands]

    def apply_inside(self, block: Block) -> None:
        if self:
            for op in block.walk():
                self.apply(op)


def keep(values: Sequence[Value], flags: Sequence[bool]) -> list[Value]:
    return [value for value, flag in zip(values, flags, strict=True) if flag]


def handed(op: Op) -> list[Value]:
    """The values that a control operation or a terminator hands on: its last, variadic parameter."""
    return op.arguments()[-1]


def set_handed(op: Op, values: list[Value]) -> None:
    op.set_arguments([*op.arguments()[:-1], values])
