"""Counts bank conflicts, sectors and barriers for a `Profile`."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from gluon_runtime.emulator.profile import LineCounts

if TYPE_CHECKING:
    from gluon_runtime.emulator.core.cohort import Cohort

_BANK_BYTES = 4
_SECTOR_BYTES = 32


def _counts(cohort: Cohort) -> LineCounts:
    assert cohort.profile
    return cohort.profile.lines[cohort.origin.frames[0]]


def _distinct_pairs(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return np.unique(np.stack([first, second.astype(np.int64)]), axis=1)


def count_shared(cohort: Cohort, ids: np.ndarray, places: np.ndarray, size: int) -> None:
    """Wide accesses go through the banks a few lanes at a time. Lanes that name the same word share a pass."""
    piece = max(size, _BANK_BYTES)
    across = cohort.banks * _BANK_BYTES // piece
    phases, pieces = _distinct_pairs(ids // min(across, cohort.warp_size), places // piece)
    depth = np.zeros((phases.max() + 1, across), int)
    np.add.at(depth, (phases, pieces % across), 1)
    counts = _counts(cohort)
    counts.shared_requests += len(np.unique(ids // cohort.warp_size))
    counts.bank_conflicts += int(np.maximum(depth.max(1) - 1, 0).sum())


def count_global(cohort: Cohort, ids: np.ndarray, addresses: np.ndarray) -> None:
    warps, _ = _distinct_pairs(ids // cohort.warp_size, addresses // _SECTOR_BYTES)
    counts = _counts(cohort)
    counts.global_requests += len(np.unique(warps))
    counts.sectors += len(warps)


def count_barrier(cohort: Cohort, warps: int) -> None:
    _counts(cohort).barriers += warps
