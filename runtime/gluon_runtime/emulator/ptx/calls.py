"""Calls: to functions of the module, and to the driver's `vprintf` and `__assertfail`."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from gluon_runtime.emulator.core.printing import format_c
from gluon_runtime.emulator.core.registers import Lanes
from gluon_runtime.emulator.core.strand import Strand
from gluon_runtime.emulator.ptx.bits import move
from gluon_runtime.emulator.ptx.decoder import Decoder, Symbol
from gluon_runtime.emulator.ptx.machine import WINDOW_SHIFT, WINDOWS, Machine
from gluon_runtime.emulator.ptx.opcodes import Opcode, Unsupported, instruction

Reader = Callable[[int], bytes]  # the bytes from a generic address on


def _symbols(decoder: Decoder, text: str) -> list[Symbol]:
    return [decoder.symbols[name.strip()] for name in text.strip("()").split(",") if name.strip()]


def _copy(decoder: Decoder, targets: list[Symbol], sources: list[Symbol]) -> None:
    def run(machine: Machine, strand: Strand, lanes: Lanes) -> None:
        for target, source in zip(targets, sources):
            machine.local.copy(strand.ids(lanes), target.offset, source.offset, min(target.size, source.size))

    decoder.effect(run)


@instruction("call", "uni")
def _call(decoder: Decoder, op: Opcode, args: list[str]) -> None:
    results = _symbols(decoder, args.pop(0)) if args[0].startswith("(") else []
    name, params = args[0], _symbols(decoder, args[1]) if len(args) > 1 else []
    if name in _SERVICES:
        return _call_service(decoder, _SERVICES[name], params)
    function = decoder.module.functions.get(name)
    if function is None or function.body is None:
        raise Unsupported(f"the function `{name}` is not part of the module")
    if decoder.guard:
        raise Unsupported("the call is predicated")
    callee, back = decoder.function_called(function), object()
    _copy(decoder, [callee.symbols[variable.name] for variable in function.params], params)
    move(decoder, callee.call_site, decoder.registers.constant(4, len(callee.returns)))
    callee.returns.append(back)
    decoder.jump(None, [("function", name)])
    decoder.code.label(back)
    _copy(decoder, results, [callee.symbols[variable.name] for variable in function.results])


def _call_service(decoder: Decoder, service: Callable[..., None], params: list[Symbol]) -> None:
    decoder.kernel.batchable = False

    def run(machine: Machine, strand: Strand, lanes: Lanes) -> None:
        for lane in strand.ids(lanes).tolist():
            frame = machine.local.data[lane]
            values = (
                int.from_bytes(frame[each.offset : each.offset + each.size].tobytes(), "little") for each in params
            )
            service(machine, lane, _reader(machine, frame), *values)

    decoder.effect(run)


def _reader(machine: Machine, frame: np.ndarray) -> Reader:
    def read(address: int) -> bytes:
        if address >> WINDOW_SHIFT == WINDOWS["local"] >> WINDOW_SHIFT:
            return frame[address - WINDOWS["local"] :].tobytes()
        return machine.memory.read_from(machine, address)

    return read


def _print(machine: Machine, lane: int, read: Reader, template: int, arguments: int) -> None:
    print(format_c(read(template), read(arguments) if arguments else b"", read), end="")


def _fail(machine: Machine, lane: int, read: Reader, message: int, *_: int) -> None:
    text = read(message).partition(b"\0")[0].decode(errors="replace")
    verb = f"in thread {lane % machine.lanes_per_cta}, reached"
    raise machine.fault_here("assert", f"assertion failed: {text}" if text else "an assertion failed", verb)


_SERVICES: dict[str, Callable[..., None]] = {"vprintf": _print, "__assertfail": _fail}
