"""The back end for AMD GPUs, and their host tensor descriptors."""

from importlib import import_module
from typing import Any


def __getattr__(name: str) -> Any:
    if name == "gfx1250":
        return import_module("gluon.amd.gfx1250")
    raise AttributeError(f"module 'gluon.amd' has no attribute {name!r}")
