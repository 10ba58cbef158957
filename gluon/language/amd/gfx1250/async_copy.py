"""Each thread copies 4, 8 or 16 bytes at a time from global memory to any place in LDS, in the background."""

from __future__ import annotations

from typing import Any

from gluon.amd import ops
from gluon.language.amd._copies import commit_group, copy_from_pointers, wait_group
from gluon.language.context import emit
from gluon.language.shared import buffer, shared_memory_descriptor
from gluon.language.values import tensor

__all__ = ["commit_group", "global_to_shared", "mbarrier_arrive", "wait_group"]


def global_to_shared(
    smem: shared_memory_descriptor, pointer: tensor, mask: Any = None, other: Any = None, cache_modifier: str = ""
) -> None:
    """Starts the copy. Elements that are masked off become `other`, or zero."""
    copy_from_pointers("global_to_shared", smem, pointer, mask, other, cache_modifier)


def mbarrier_arrive(mbarrier: shared_memory_descriptor) -> None:
    """Each thread arrives once its copies have landed."""
    emit(ops.async_copy_arrive, buffer(mbarrier, "the mbarrier").handle)
