"""Plain loops that the compiler splits between agents. See docs/pipelining.md."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from gluon.core.errors import CompilationError
from gluon.ir.ops import pipeline as ops
from gluon.language import expect
from gluon.language.context import emit
from gluon.language.descriptors import coordinates, descriptor, tensor_descriptor
from gluon.language.shared import shared_memory_descriptor


def pipeline(stages: int, main: str = "compute", registers: Sequence[tuple[str, int]] = ()) -> None:
    """Runs each `gl.agent` of this kernel on warps of its own, with rings of `stages` buffers between them.

    The agent named `main` runs on the kernel's warps, with all unmarked statements. `registers` has pairs
    (agent, registers a thread) for other agents, where the compiler's choice does not suit.
    """
    pairs = [expect.sequence(pair, "each entry of `registers`") for pair in expect.sequence(registers, "`registers`")]
    if any(len(pair) != 2 for pair in pairs):
        raise CompilationError("each entry of `registers` must be a pair (agent, registers a thread)")
    emit(
        ops.pipeline,
        stages=expect.integer(stages, "the number of stages"),
        main=expect.string(main, "the main agent's name"),
        agents=tuple(expect.string(name, "an agent's name") for name, _ in pairs),
        registers=tuple(expect.integer(count, "a number of registers") for _, count in pairs),
    )


def fetch(desc: tensor_descriptor, coords: Sequence[Any], stages: int | None = None) -> shared_memory_descriptor:
    """A new buffer that holds the block of `desc` at `coords`. `stages` sets the length of its ring in a pipeline."""
    desc = descriptor(desc)
    count = None if stages is None else expect.integer(stages, "the number of stages")
    return shared_memory_descriptor(emit(ops.fetch, desc.handle, coordinates(coords), stages=count), desc.dtype)
