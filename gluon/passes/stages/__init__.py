"""Software pipelining by `num_stages`: a loop's loads start iterations ahead. See docs/without-layouts.md.

`ahead` runs a loop's addressing for later iterations, `rings` keeps what arrives in shared memory, `registers` keeps it
in registers, and `stager` decides between them. Each vendor's subclass of `Stager` says what its chips can copy.
"""

from __future__ import annotations

import importlib

from gluon.ir.backend import Backend, Options, Pass
from gluon.ir.nodes import Module
from gluon.ir.tags import STAGES


def when_asked(name: str, home: str, function: str = "stage_loads") -> Pass:
    """A pass from a module that is imported only for kernels that want stages."""

    def run(module: Module, backend: Backend, options: Options) -> None:
        if options.schedules or any(STAGES.get(op) for op in module.entry.body.walk()):
            getattr(importlib.import_module(home), function)(module, backend, options)

    return Pass(name, run)
