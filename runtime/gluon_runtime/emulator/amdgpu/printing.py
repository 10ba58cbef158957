"""ockl's printf, taken at its calls, and traps."""

from __future__ import annotations

import re
import struct
import sys

import numpy as np

from gluon_runtime.emulator.amdgpu.decoder import Decoder
from gluon_runtime.emulator.amdgpu.registry import Call, amdgcn, function, instruction, llvm
from gluon_runtime.emulator.amdgpu.syntax import Cursor, unquote
from gluon_runtime.emulator.amdgpu.types import Value
from gluon_runtime.emulator.amdgpu.workgroups import Message, Workgroups
from gluon_runtime.emulator.core.registers import Lanes
from gluon_runtime.emulator.core.strand import Strand

_CONVERSION = re.compile(r"%([-+ #0]*\d*(?:\.\d+)?)(hh|h|ll|l|z)?([%a-zA-Z])")


def _format(parts: list[bytes | int]) -> str:
    rest = iter(parts)

    def text(part: bytes | int) -> str:
        return part.partition(b"\0")[0].decode(errors="replace") if isinstance(part, bytes) else str(part)

    def convert(match: re.Match[str]) -> str:
        flags, length, kind = match.groups()
        if kind == "%":
            return "%"
        value = next(rest, 0)
        if kind == "s" or isinstance(value, bytes):
            return f"%{flags}s" % text(value)
        if kind in "fFeEgG":
            return f"%{flags}{kind}" % struct.unpack(">d", value.to_bytes(8))
        if kind == "p":
            return hex(value)
        bits = {"hh": 8, "h": 16, None: 32}.get(length, 64)
        value &= (1 << bits) - 1
        value -= (value >> bits - 1 << bits) * (kind in "di")
        return f"%{flags}{kind}" % value if kind in "diuxXoc" else match[0]

    return _CONVERSION.sub(convert, text(next(rest, b"")))


@function("__ockl_printf_begin", "__ockl_fprintf_stdout_begin", "__ockl_fprintf_stderr_begin")
def _begin(d: Decoder, call: Call) -> Value:
    to_stderr = "stderr" in call.name
    d.batchable &= to_stderr

    def run(cohort: Workgroups, strand: Strand, lanes: Lanes) -> None:
        cohort.messages.update((lane, Message(to_stderr)) for lane in strand.ids(lanes).tolist())

    d.effect(run)
    return d.constant(call.type, 0)


@function(*(f"__ockl_{name}_append_{what}" for name in ("printf", "fprintf") for what in ("args", "string_n")))
def _append(d: Decoder, call: Call) -> Value:
    registers, is_string = [arg.register for arg in call.args[1:]], "string" in call.name

    def run(cohort: Workgroups, strand: Strand, lanes: Lanes) -> None:
        for lane, (_, (first, *rest, is_last)) in zip(strand.ids(lanes).tolist(), strand.each(lanes, *registers)):
            message = cohort.messages[lane]
            if is_string:
                allocation = cohort.memory.find(cohort, first, rest[0], "printed")
                message.parts.append(allocation.storage[first - allocation.start :][: rest[0]].tobytes())
            else:
                message.parts += rest[:first]
            if is_last and message.to_stderr:
                cohort.complaint = _format(message.parts).strip()
            elif is_last:
                sys.stdout.write(_format(message.parts))

    d.effect(run, data=registers)
    return d.constant(call.type, 0)


def _stop(d: Decoder, message: str, otherwise: str) -> None:
    def run(cohort: Workgroups, strand: Strand, lanes: Lanes) -> None:
        thread = int(np.min(strand.ids(lanes))) % cohort.lanes_per_cta
        raise cohort.fault_here(
            "assert", message or cohort.complaint or otherwise, f"reached, first in thread {thread},"
        )

    d.effect(run)


@llvm("trap", "debugtrap", "ubsantrap")
def _trap(d: Decoder, call: Call) -> None:
    note = d.module.metadata.get(call.rest.after("!annotation") or "", "")
    message = f"assertion failed: {unquote(note).decode(errors='replace')}" if '"' in note else ""
    _stop(d, message, "an assertion failed")


@instruction("unreachable")
def _unreachable(d: Decoder, opcode: str, cursor: Cursor) -> None:
    _stop(d, "", "code that the compiler took to be unreachable has run")
    d.exit()


@amdgcn("endpgm")
def _end(d: Decoder, call: Call) -> None:
    d.exit()
