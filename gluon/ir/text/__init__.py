"""TTGIR as text, in Triton 3.6's syntax."""

from collections.abc import Callable

from gluon.ir.backend import Target
from gluon.ir.nodes import Module
from gluon.ir.text import layouts, vendor_layouts  # noqa: F401  (they register their spellings)
from gluon.ir.text.printer import print_module
from gluon.ir.text.registry import register_memory_space, register_spelling, translates

__all__ = ["parse_module", "print_module", "register_memory_space", "register_spelling", "translates"]


def parse_module(text: str, filename: str, load_dialects: Callable[[str], Target]) -> Module:
    """The verified module that `text` spells. Any fault in it is a CompilationError at its line and column.

    `load_dialects` gets the name of the module's target, such as "sm_90", before anything else is read. It declares
    that back end's operations and layouts, and returns the target. Operations that the text gives no location get
    their position in it.
    """
    from gluon.ir.text.modules import ModuleParser  # every compile prints, but few parse

    return ModuleParser(text, filename).read(load_dialects)
