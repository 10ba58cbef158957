"""NVIDIA's builtins, by generation: `ampere`, `hopper` and `blackwell`."""

from gluon.language.lazy import submodules

__getattr__ = submodules(__name__)
