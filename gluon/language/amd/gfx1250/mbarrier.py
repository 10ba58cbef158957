"""Barriers in LDS that count arrivals, and change their phase each time the count is reached."""

from __future__ import annotations

from typing import Any

from gluon.amd import ops
from gluon.core.dtypes import int32
from gluon.language import casts, expect
from gluon.language.context import emit
from gluon.language.shared import buffer, shared_memory_descriptor
from gluon.language.values import tensor
from gluon.layouts import MBarrierLayout

__all__ = ["MBarrierLayout", "arrive", "init", "wait"]


def init(mbarrier: shared_memory_descriptor, count: int) -> None:
    """Sets how many arrivals complete a phase. A TDM load makes one for each wave, all else one for each thread."""
    emit(ops.init_barrier, buffer(mbarrier, "the mbarrier").handle, count=expect.integer(count, "an mbarrier's count"))


def wait(mbarrier: shared_memory_descriptor, phase: Any) -> None:
    """Waits until the phase of this parity has completed."""
    emit(ops.wait_barrier, buffer(mbarrier, "the mbarrier").handle, casts.index(phase, "the phase"))


def arrive(mbarrier: shared_memory_descriptor, *, count: int = 1) -> tensor:
    """Every thread arrives `count` times. Gives the phase before that, which counts down from 0 modulo 8."""
    handle = buffer(mbarrier, "the mbarrier").handle
    return tensor(emit(ops.arrive_barrier, handle, count=expect.integer(count, "an mbarrier's count")), int32)
