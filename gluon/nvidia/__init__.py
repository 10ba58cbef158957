"""The back end for NVIDIA GPUs, and their host tensor descriptors."""

from importlib import import_module
from typing import Any


def __getattr__(name: str) -> Any:
    if name in ("hopper", "blackwell"):
        return import_module(f"gluon.nvidia.{name}")
    raise AttributeError(f"module 'gluon.nvidia' has no attribute {name!r}")
