"""Builtins for gfx950: those of `cdna3`, `mfma_scaled`, and direct copies to LDS."""

from __future__ import annotations

from typing import Any

from gluon.language.amd._buffers import (
    buffer_atomic_add,
    buffer_atomic_and,
    buffer_atomic_max,
    buffer_atomic_min,
    buffer_atomic_or,
    buffer_atomic_xchg,
    buffer_atomic_xor,
    buffer_load,
    buffer_store,
)
from gluon.language.amd._matrices import mfma, multiply_scaled
from gluon.language.amd.cdna4 import async_copy
from gluon.language.values import tensor
from gluon.layouts.amd import get_mfma_scale_layout

__all__ = [
    "async_copy",
    "buffer_atomic_add",
    "buffer_atomic_and",
    "buffer_atomic_max",
    "buffer_atomic_min",
    "buffer_atomic_or",
    "buffer_atomic_xchg",
    "buffer_atomic_xor",
    "buffer_load",
    "buffer_store",
    "get_mfma_scale_layout",
    "mfma",
    "mfma_scaled",
]


def mfma_scaled(a: tensor, a_scale: Any, a_format: str, b: tensor, b_scale: Any, b_format: str, acc: tensor) -> tensor:
    """`(a * a_scale) @ (b * b_scale) + acc`, with an e8m0 scale for each 32 elements along K.

    A format is "e4m3", "e5m2" or "e2m1", which packs two elements into a byte. A scale may be None or one number.
    """
    return multiply_scaled("mfma_scaled", ((a, a_scale, a_format), (b, b_scale, b_format)), acc)
