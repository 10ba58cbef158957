"""Puts the report of a sanitized kernel into words."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from gluon_runtime.emulator.core.source import numbered, plural, quote
from gluon_runtime.errors import FaultKind, KernelFault
from gluon_runtime.operands import Operand, arrays_in
from gluon_runtime.probes import formats
from gluon_runtime.program import Frame, Probe, Program

_MBARRIER_BYTES = 8
_WRAPPED = -(1 << 24)  # an offset below this is probably a large one that has overflowed
_VIEW_ADVICE = "Check the index. A ring's index must wrap around."
_HANG_ADVICE = (
    "Check each mbarrier's count, expected bytes and phase. If a wait may rightly take longer, raise "
    "GLUON_SANITIZE_TIMEOUT."
)


def explain(program: Program, operands: Sequence[Operand], report: bytes, limit: float) -> KernelFault | None:
    """The fault in `report`, if there is one. `limit` is the seconds that a wait was given."""
    number, thread, seen, *ids, rank = formats.FAULT.unpack_from(report, formats.FAULT_AT)
    if not number:
        return None
    assert program.probes
    metadata, probe = program.metadata, program.probes.table[number - 1]
    first = ids[0] // metadata.cluster_size * metadata.cluster_size * metadata.num_ctas
    ctas = [(first + each, ids[1], ids[2]) for each in range(metadata.cluster_size * metadata.num_ctas)]
    lines = [f"  in thread {thread} of CTA {ctas[rank]}{_partition(probe)}:", *quote(probe.frames)]
    kind: FaultKind
    if probe.kind == "global":
        kind, headline, advice = _global_access(program, operands, probe, seen)
    elif probe.kind == "view":
        kind, headline, advice = "out-of-bounds", _view(probe, seen), _VIEW_ADVICE
    elif probe.kind == "assert":
        kind, advice = "assert", ""
        headline = f"assertion failed: {probe.name}" if probe.name else "an assertion failed"
    else:
        kind, headline, advice = "deadlock", f"a wait in CTA {ctas[rank]} took over {limit:g} s", _HANG_ADVICE
        lines = _whereabouts(program, report, ctas)
    text = "\n".join([f"{headline}, in kernel `{metadata.name}`", *lines, *([advice] if advice else [])])
    return KernelFault(kind, text, compiled_in=True)


def _partition(probe: Probe) -> str:
    return f" (partition {probe.partition})" if probe.partition else ""


def _global_access(
    program: Program, operands: Sequence[Operand], probe: Probe, seen: int
) -> tuple[FaultKind, str, str]:
    names = [f"`{program.metadata.params[index].name}`" for index in probe.arrays]
    view = next(arrays_in([operands[index] for index in probe.arrays[:1]]), None)
    address = (seen + (view.address if view else 0)) % (1 << 64)
    what = f"{probe.name} reaches {plural(probe.size, 'byte')} at address {address:#x}"
    if view:
        what += f", which is byte {seen} (element {seen // view.itemsize}) of {names[0]}"
    if address % probe.alignment and (not view or address in view.storage()):
        advice = "Check the pointer's casts, and what gl.multiple_of and gl.max_contiguous promise."
        return "misaligned", f"{what}, but needs an alignment of {probe.alignment} bytes", advice
    if view and (storage := view.storage()):
        what += f", whose allocation has the bytes {storage.start - view.address} to {storage.stop - view.address - 1}"
    elif view:
        what += ", which is empty"
    else:
        what += f", from the null pointer {names[0]}" if names else ", from a null pointer"
    if names[1:]:
        what += f", and is not in {' or '.join(names[1:])} either"
    if seen < _WRAPPED:
        return "out-of-bounds", what, "An offset may have wrapped around 32 bits: compute it in int64."
    return "out-of-bounds", what, "Check the mask and the offsets, or the descriptor's shape and strides."


def _view(probe: Probe, index: int) -> str:
    """A view that has come through a loop or a branch tells only small indices, and not its range."""
    if probe.size:
        return f"index {index} is past {probe.name}, where only 0 to {probe.size - 1} are valid"
    return f"index {index}{' or beyond' * (abs(index) >= formats.MOST_INDEX)} is past {probe.name}"


def _whereabouts(program: Program, report: bytes, ctas: Sequence[tuple[int, ...]]) -> list[str]:
    """One entry for all the warps and CTAs that are in the same state."""
    groups: dict[tuple[str, str, tuple[Frame, ...]], list[tuple[int, ...]]] = defaultdict(list)
    for rank, cta in enumerate(ctas):
        warps = defaultdict(list)
        for warp in range(program.metadata.num_warps):
            warps[_place(program, report, rank * formats.MOST_WARPS + warp)].append(warp)
        for (state, frames), found in warps.items():
            groups[numbered("warp", found), state, frames].append(cta)
    lines = []
    for (who, state, frames), where in groups.items():
        named = f"CTA {where[0]}" if len(where) == 1 else f"CTAs {', '.join(map(str, where))}"
        lines += [f"  {who} of {named}{state}{':' * bool(frames)}", *quote(frames)]
    return lines


def _place(program: Program, report: bytes, index: int) -> tuple[str, tuple[Frame, ...]]:
    """What one warp was doing, and where."""
    assert program.probes
    number, seen = formats.PLACE.unpack_from(report, formats.PLACES_AT + index * formats.PLACE.size)
    probe = program.probes.table[number - 1] if number else None
    if probe is None or (probe.kind == "place" and probe.name in ("return", "warp_return")):
        return ", finished or idle", ()
    return f"{_partition(probe)}, {_state(program, probe, seen)}", probe.frames


def _state(program: Program, probe: Probe, seen: int) -> str:
    peers = " and ".join(probe.peers)
    if probe.kind == "mbarrier":
        signalled = f"which is signalled by {peers}" if peers else "which nothing signals"
        return f"waiting for the phase of parity {seen & 1} of {_mbarrier(program, probe, seen & -2)}, {signalled}"
    if probe.kind == "named barrier":
        return f"waiting at named barrier {seen} for {peers}"
    return "waiting for the other CTAs of the cluster" if probe.kind == "cluster" else f"stopped at {probe.name}"


def _mbarrier(program: Program, probe: Probe, offset: int) -> str:
    for buffer in [program.debug.buffers[index] for index in probe.buffers] if program.debug else ():
        if 0 <= offset - buffer.offset < buffer.size:
            index = f"[{(offset - buffer.offset) // _MBARRIER_BYTES}]" * (buffer.size > _MBARRIER_BYTES)
            return f"the mbarrier `{buffer.name}{index}`"
    return f"the mbarrier at byte {offset} of shared memory"
