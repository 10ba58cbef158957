"""A host's `TensorDescriptor` that has no layout, as Triton's own language has them, is passed as its parts."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from typing import Any

from gluon.compiler.backends import find_backend
from gluon.core.dtypes import parse_dtype
from gluon.core.target import Target
from gluon.language.block_copies import ALIGNMENT, tma_layout
from gluon.language.blocks import Block, tensor_descriptor
from gluon.language.constants import constexpr, translated
from gluon_runtime import LaunchError, TensorDescriptor
from gluon_runtime.devices import choose_device


@lru_cache(maxsize=256)
def _block(shape: tuple[int, ...], padding: str) -> constexpr:
    return constexpr(Block(shape, padding))


def _parts(given: Any, native: Any = None) -> tensor_descriptor:
    block = _block((*given.block_shape,), given.padding)
    return tensor_descriptor(given.base, (*given.shape,), (*given.strides,), block, native)


def _parts_for_tma(given: Any) -> tensor_descriptor:
    return _parts(given, given if isinstance(given, TensorDescriptor) else translated(given))


def unpacker_for(with_tma: bool) -> Callable[[Any], tensor_descriptor]:
    return _parts_for_tma if with_tma else _parts


def unpacker(name: str, descriptor: TensorDescriptor, target: Target | None) -> Callable[[Any], tensor_descriptor]:
    """The function that takes such descriptors apart. Where TMA can move their blocks, they are passed whole too."""
    base, geometry, block_shape, _ = descriptor.view()
    target = target or find_backend(choose_device([(name, base)]).target).target
    with suppress(LaunchError):  # the array is not aligned
        geometry.check(base.dtype, len(block_shape), ALIGNMENT)
        if tma_layout(block_shape, parse_dtype(base.dtype), geometry.padding, target):
            return _parts_for_tma
    return _parts
