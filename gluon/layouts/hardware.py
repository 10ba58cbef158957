"""The few facts about targets that decide which layouts suit them."""

from __future__ import annotations

import re
from typing import Any

from gluon.core.errors import CompilationError
from gluon.layouts import arguments

MFMA_VERSIONS = {"gfx908": 1, "gfx90a": 2, "gfx942": 3, "gfx950": 4}
WMMA_VERSIONS = {"gfx11": 1, "gfx120": 2, "gfx125": 3}  # by the start of the name


def architecture(target: Any) -> str:
    """The plain name, such as "sm_90", of a target or a device."""
    target = arguments.unwrap(target)
    name = str(getattr(target, "name", target)).removeprefix("emu:")
    if match := re.fullmatch(r"(sm_\d{2,3})[af]?", name):
        return match[1]
    if name in MFMA_VERSIONS or (re.fullmatch(r"gfx1\w{3}", name) and wmma_version(name)):
        return name
    raise CompilationError(f"unknown target {name!r}", 'name one such as "sm_80", "sm_90", "gfx942" or "gfx1200"')


def wmma_version(name: str) -> int | None:
    return next((version for prefix, version in WMMA_VERSIONS.items() if name.startswith(prefix)), None)


def warp_size_of(target: Any) -> int:
    return 64 if architecture(target) in MFMA_VERSIONS else 32


def bank_count(target: Any = None) -> int:
    return 64 if target is not None and architecture(target) in ("gfx950", "gfx1250") else 32
