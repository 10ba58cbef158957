"""TTGIR as text, in Triton 3.6's syntax."""

from gluon.ir.text import layouts  # noqa: F401  (registers their spellings)
from gluon.ir.text.printer import print_module
from gluon.ir.text.registry import register_layout, register_memory_space

__all__ = ["print_module", "register_layout", "register_memory_space"]
