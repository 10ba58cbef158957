"""`schedule_hint="attention"`: asks LLVM to interleave the exponentials of a loop with its matrix instructions."""

from __future__ import annotations

from gluon.amd import ops as amd
from gluon.ir import ops
from gluon.ir.nodes import Function
from gluon.passes.editing import make

_EXP_WITH_MFMA = 2  # the strategy of iglp.opt
_OWN_SCHEDULE = (amd.sched_barrier, amd.sched_group_barrier, amd.interleave)


def hint_attention(function: Function) -> None:
    for loop in [op for op in function.body.walk() if op.kind is ops.for_]:
        body, at = loop.regions[0], loop.location
        kinds = [op.kind for op in body.ops]
        if kinds.count(ops.dot) + kinds.count(amd.dot_scaled) >= 2 and not any(k in kinds for k in _OWN_SCHEDULE):
            start, end = (make(amd.sched_barrier, [], None, at, mask=0) for _ in range(2))
            body.ops[:-1] = [start, make(amd.interleave, [], None, at, strategy=_EXP_WITH_MFMA), *body.ops[:-1], end]
