"""The hardware has no groups of copies, only a counter of a wave's instructions, which end in order.

So a wait for a group lets as many instructions stay in flight as are sure to have been issued after it, on any path.
"""

from __future__ import annotations

from collections.abc import Callable

from gluon.amd.ops import COPIES
from gluon.ir import ops
from gluon.ir.nodes import Block, Op

MOST_PENDING = 63  # the counter's limit
Counts = tuple[int, ...]  # the fewest instructions since the latest commit, since the one before it, and so on


def count_waits(body: Block, instructions: Callable[[Op], int]) -> dict[Op, int]:
    """`instructions(copy)` is how many every wave is sure to issue for it."""
    waits = [op for op in body.walk() if op.kind is ops.wait_group]
    if not waits:
        return {}
    issued = {op: instructions(op) for op in body.walk() if op.kind in COPIES}
    seen: dict[Op, Counts] = {}

    def meet(op: Op, counts: Counts) -> Counts:
        seen[op] = tuple(map(min, seen.get(op, counts), counts))
        return seen[op]

    def run(block: Block, counts: Counts) -> Counts:
        for op in block.ops:
            if op in issued:
                counts = tuple(count + issued[op] for count in counts)
            elif op.kind is ops.commit_group:
                counts = (0, *counts[:-1])
            elif op.kind is ops.wait_group:
                meet(op, counts)
            elif op.kind is ops.if_:
                counts = tuple(map(min, *(run(region, counts) for region in op.regions)))
            elif op.kind in (ops.for_, ops.while_):
                counts = loop(op, counts)
        return counts

    def loop(op: Op, counts: Counts) -> Counts:
        head = meet(op, counts)
        while True:
            leaving = run(op.regions[0], head) if op.kind is ops.while_ else head
            if head == (head := meet(op, run(op.regions[-1], leaving))):
                return leaving

    never = 1 << 30  # since a commit that has not happened
    run(body, (0, *[never] * max(op.attrs["num"] for op in waits)))
    # Copies that are not yet committed are not counted, so a wait for no groups also covers them.
    return {op: min(seen[op][op.attrs["num"]] - seen[op][0], MOST_PENDING) for op in waits}
