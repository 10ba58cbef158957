"""Marks for the profiler."""

from __future__ import annotations

import json
from collections.abc import Iterator
from contextlib import contextmanager

from gluon.ir.ops.probes import SCOPES
from gluon.language import expect
from gluon.language.context import Context, Scope, Tagged


class _Timed(Scope):
    def __init__(self, name: str) -> None:
        self.name = name

    @contextmanager
    def around(self, context: Context) -> Iterator[None]:
        if not context.options.profile:
            yield
            return
        builder, at = context.builder, context.builder.location
        note = self.name, at.file, at.line, at.function, context.work  # the last tells unrolled iterations apart
        with Tagged(SCOPES((*(builder.tags or {}).get(SCOPES.name, ()), json.dumps(note)))).around(context):
            yield


def scope(name: str) -> Scope:
    """`with gl.scope("softmax"):` gives the block a row in `gluon.profile()`, and a bar in its timelines.

    `name` is any constant string. Scopes may nest, and work in every partition. Unless the kernel is being profiled, a
    scope changes nothing in its code.

    Targets: all.

    Example, in a kernel:
        >>> with gl.scope("reduce"):
        ...     total = gl.sum(gl.arange(0, 8, layout))
        >>> total
        28
    """
    return _Timed(expect.string(name, "the scope's name"))
