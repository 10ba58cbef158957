"""Which pointer arguments each address can come from.

Kernels see true host addresses, and arrays lie close together there. Without this, an index that runs out of one array
could land unnoticed in the next.
"""

from __future__ import annotations

from gluon_runtime.emulator.core.code import Arithmetic, Effect, Flow, Step
from gluon_runtime.emulator.core.registers import Register

_UNKNOWN = 1  # in a set of arguments, whose argument i is bit i + 1: the value may come from none of them


def trace_pointers(steps: list[Step], arguments: dict[Register, int]) -> dict[Register, tuple[int, ...]]:
    """Given the registers that hold pointer arguments, find all the 64-bit ones that surely derive from them."""
    sources = {register: 2 << index for register, index in arguments.items()}
    rules = []
    for step in steps:
        if isinstance(step, Effect):
            sources.update((register, _UNKNOWN) for register in step.writes if register & 3 == 3)
        elif isinstance(step, Arithmetic):
            for each in step.instructions:
                if (result := each.writes[0]) & 3 == 3:
                    rules.append((result, [read for read in each.reads if read & 3 == 3], each.flow is Flow.COPY))
                    sources.setdefault(result, 0)
    changed = True
    while changed:
        changed = False
        for result, reads, is_copy in rules:
            either, all_unknown = 0, _UNKNOWN
            for read in reads:
                either |= (source := sources.get(read, _UNKNOWN))
                all_unknown &= source
            # A pointer plus an integer is that pointer; a choice between the two could be anything.
            found = sources[result] | (either if is_copy and reads else either & ~_UNKNOWN | all_unknown)
            if found != sources[result]:
                sources[result], changed = found, True
    members = {bits: tuple(i for i in range(bits.bit_length()) if bits & 2 << i) for bits in set(sources.values())}
    return {register: members[bits] for register, bits in sources.items() if not bits & _UNKNOWN}
