"""Appends type-checked operations to a block."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

from gluon import layouts
from gluon.core.dtypes import DType
from gluon.core.errors import CompilationError
from gluon.core.location import UNKNOWN, Location
from gluon.ir import ops
from gluon.ir.backend import Site
from gluon.ir.declare import OpKind, Trait
from gluon.ir.nodes import Block, Op, Value
from gluon.ir.types import TensorType, Type
from gluon.ir.verify import result_types
from gluon.layouts.base import DistributedLayout


@lru_cache(maxsize=4096)
def _interchangeable(type: TensorType, layout: DistributedLayout) -> bool:
    try:
        return layout.rank == type.rank and layouts.equivalent(type.layout, layout, type.shape)
    except CompilationError:  # the layout cannot hold this shape at all
        return False


class Builder:
    """`b(kind, *operands, **attributes)` appends an operation and gives its result, its results or None."""

    def __init__(self, block: Block, site: Site, location: Location = UNKNOWN) -> None:
        self.block = block
        self.site = site
        self.location = location
        self.tags: Mapping[str, Any] | None = None  # given to every new operation

    def __call__(self, kind: OpKind, /, *arguments: Any, **attrs: Any) -> Any:
        results = self.create(kind, *arguments, **attrs).results
        return results if kind.many_results else results[0] if results else None

    def create(
        self, kind: OpKind, /, *arguments: Any, result: Any = None, regions: Sequence[Block] = (), **attrs: Any
    ) -> Op:
        operands, segments = kind.flatten(arguments)
        if kind.traits & Trait.SAME_OPERANDS and len(operands) > 1:
            operands = self.unify(operands)
        attrs = kind.defaults | attrs
        try:
            types = result_types(kind, operands, segments, attrs, result, list(regions), self.site)
        except CompilationError as error:
            raise error.at(self.location) from None
        op = Op(kind, operands, segments, attrs, types, list(regions), self.location, self.tags)
        self.block.ops.append(op)
        return op

    def constant(self, value: int | float, type: Type | DType) -> Value:
        return self(ops.constant, value=value, result=type)

    def respell(self, value: Value, layout: DistributedLayout) -> Value:
        """`value` with `layout`, if that is free: its own is unresolved, or the same map. Otherwise unchanged."""
        type = value.type
        if not isinstance(type, TensorType) or type.layout == layout or not layout.is_resolved:
            return value
        wanted = TensorType(type.dtype, type.shape, layout)
        if not type.layout.is_resolved:
            return self(ops.set_auto_layout, value, result=wanted) if layout.rank == type.rank else value
        return self(ops.convert_layout, value, result=wanted) if _interchangeable(type, layout) else value

    def unify(self, values: list[Value]) -> list[Value]:
        """Respells the tensors with the first resolved layout among them."""
        for value in values:
            if isinstance(value.type, TensorType) and value.type.layout.is_resolved:
                return [self.respell(other, value.type.layout) for other in values]
        return values

    @contextmanager
    def inside(self, block: Block, site: Site | None = None) -> Iterator[Block]:
        saved = self.block, self.site
        self.block, self.site = block, site or self.site
        try:
            yield block
        finally:
            self.block, self.site = saved
