"""The tensor data mover: copies of whole blocks, which clip at the array's upper edges."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from gluon.amd import ops
from gluon.core.errors import CompilationError
from gluon.language import casts, expect
from gluon.language.amd._copies import require
from gluon.language.context import emit
from gluon.language.descriptors import (
    coordinates,
    describe_array,
    descriptor,
    tensor_descriptor,
    tensor_descriptor_type,
)
from gluon.language.shared import buffer, shared_memory_descriptor
from gluon.language.values import describe, known_value, tensor
from gluon.layouts import PaddedSharedLayout, SwizzledSharedLayout

__all__ = [
    "async_load",
    "async_store",
    "async_wait",
    "make_tensor_descriptor",
    "tensor_descriptor",
    "tensor_descriptor_type",
]


def make_tensor_descriptor(
    base: tensor, shape: Sequence[Any], strides: Sequence[Any], block_shape: Sequence[int], layout: Any
) -> tensor_descriptor:
    """A descriptor of the array at `base`. Strides count elements, and the last must be 1."""
    require("tdm", "tdm.make_tensor_descriptor")
    kinds: Any = PaddedSharedLayout | SwizzledSharedLayout
    expect.instance(layout, kinds, "the layout of a TDM block", "a PaddedSharedLayout or a SwizzledSharedLayout")
    shape, strides = expect.sequence(shape, "the shape"), expect.sequence(strides, "the strides")
    if strides and not isinstance(last := known_value(strides[-1]), tensor) and last != 1:
        raise CompilationError(f"the last stride of a tensor descriptor must be 1, not {describe(last)}")
    return describe_array(base, shape, strides, block_shape, layout, "zero")


def async_load(
    src: tensor_descriptor,
    offsets: Sequence[Any],
    dest: shared_memory_descriptor,
    pred: Any = True,
    mbarrier: shared_memory_descriptor | None = None,
) -> None:
    """Starts loading the block at `offsets`, which must not be negative. Each wave then arrives on `mbarrier`."""
    barrier = None if mbarrier is None else buffer(mbarrier, "the mbarrier").handle
    operands = descriptor(src).handle, coordinates(offsets), buffer(dest, "the destination").handle
    emit(ops.tdm_load, *operands, casts.predicate(pred), barrier)


def async_store(dest: tensor_descriptor, offsets: Sequence[Any], src: shared_memory_descriptor) -> None:
    """Starts storing `src` to the block at `offsets`."""
    emit(ops.tdm_store, descriptor(dest).handle, coordinates(offsets), buffer(src, "the source").handle)


def async_wait(num_outstanding: int = 0) -> None:
    """Waits until all but the latest `num_outstanding` loads and stores are done."""
    emit(ops.tdm_wait, [], num=expect.integer(num_outstanding, "`num_outstanding`"))
