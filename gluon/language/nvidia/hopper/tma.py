"""The tensor memory accelerator: one thread starts the copy of a whole block, which clips at the array's edges."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from gluon.ir.nodes import Value
from gluon.language import casts, expect
from gluon.language.context import emit
from gluon.language.descriptors import (
    coordinates,
    descriptor,
    make_tensor_descriptor,
    tensor_descriptor,
    tensor_descriptor_type,
)
from gluon.language.shared import buffer, shared_memory_descriptor
from gluon.nvidia import ops

__all__ = [
    "async_atomic_add",
    "async_atomic_and",
    "async_atomic_max",
    "async_atomic_min",
    "async_atomic_or",
    "async_atomic_xor",
    "async_copy_global_to_shared",
    "async_copy_shared_to_global",
    "async_load",
    "async_store",
    "make_tensor_descriptor",
    "prefetch",
    "store_wait",
    "tensor_descriptor",
    "tensor_descriptor_type",
]


def async_copy_global_to_shared(
    tensor_desc: tensor_descriptor,
    coord: Sequence[Any],
    barrier: shared_memory_descriptor,
    result: shared_memory_descriptor,
    pred: Any = True,
    multicast: Any = False,
) -> None:
    """Starts loading the block at `coord` into `result`; its bytes count on `barrier`.

    With `multicast=True`, CTAs that the layout gives the same data share one load. With an integer mask, this CTA's
    load lands in every CTA whose bit is set, and counts on each one's barrier.
    """
    desc, at = descriptor(tensor_desc).handle, coordinates(coord)
    operands = desc, at, buffer(barrier, "the mbarrier").handle, buffer(result, "the destination").handle
    if multicast is False or multicast is None:
        emit(ops.tma_load, *operands, casts.predicate(pred))
    else:
        ctas = None if multicast is True else casts.index(multicast, "the mask of CTAs")
        emit(ops.tma_multicast, *operands, casts.predicate(pred), ctas)


def _outgoing(tensor_desc: Any, coord: Any, src: Any) -> tuple[Value, list[Value], Value]:
    return descriptor(tensor_desc).handle, coordinates(coord), buffer(src, "the source").handle


def async_copy_shared_to_global(
    tensor_desc: tensor_descriptor, coord: Sequence[Any], src: shared_memory_descriptor
) -> None:
    """Starts storing `src` to the block at `coord`. Stores of threads to `src` need `fence_async_shared` first."""
    emit(ops.tma_store, *_outgoing(tensor_desc, coord, src))


async_load, async_store = async_copy_global_to_shared, async_copy_shared_to_global


def _reduction(kind: str) -> Callable[..., None]:
    def function(tensor_desc: tensor_descriptor, coord: Sequence[Any], src: shared_memory_descriptor) -> None:
        emit(ops.tma_reduce, *_outgoing(tensor_desc, coord, src), kind=kind)

    function.__name__ = function.__qualname__ = f"async_atomic_{kind}"
    function.__doc__ = f"A TMA store that combines each element with the array's by an atomic {kind}."
    return function


async_atomic_add, async_atomic_min, async_atomic_max = map(_reduction, ("add", "min", "max"))
async_atomic_and, async_atomic_or, async_atomic_xor = map(_reduction, ("and", "or", "xor"))


def prefetch(tensor_desc: tensor_descriptor, coord: Sequence[Any], pred: Any = True) -> None:
    """Brings the block at `coord` into the L2 cache."""
    emit(ops.tma_prefetch, descriptor(tensor_desc).handle, coordinates(coord), casts.predicate(pred))


def store_wait(pendings: int) -> None:
    """Waits until all but the latest `pendings` stores have read their buffers."""
    emit(ops.tma_store_wait, pendings=expect.integer(pendings, "`pendings`"))
