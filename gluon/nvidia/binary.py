"""PTX to a cubin, in this process and without a GPU, through nvJitLink."""

from __future__ import annotations

import re
from dataclasses import dataclass
from functools import cache
from typing import Any

from gluon.core.errors import CompilationError
from gluon.core.location import Location
from gluon_runtime.program import DebugTable

_COMPLAINT = re.compile(r"(?:line (\d+); )?(?:error|fatal)\s*: (.*)")


@dataclass(frozen=True)
class Cubin:
    code: bytes
    registers: int
    spills: int  # 32-bit words of the stack frame that spills take
    notes: list[str]


@cache
def _linker() -> Any:
    try:
        from cuda.bindings import nvjitlink

        nvjitlink.version()
    except Exception as error:  # the loader's errors have no common base
        raise CompilationError(
            f"cannot load nvJitLink: {error}", "pip install cuda-bindings nvidia-nvjitlink"
        ) from None
    return nvjitlink


def _read(size: int, getter: Any, handle: int) -> bytes:
    buffer = bytearray(size)
    if size:
        getter(handle, buffer)
    return bytes(buffer)


def assemble(ptx: str, architecture: str, fuse: bool, debug: DebugTable) -> Cubin:
    link = _linker()
    options = [f"-arch={architecture}", "-lineinfo", "-verbose", "-no-cache", f"-fma={int(fuse)}"]
    handle, text = link.create(len(options), options), ptx.encode()
    try:
        link.add_data(handle, link.InputType.PTX, text, len(text), "kernel.ptx")
        link.complete(handle)
        code = _read(link.get_linked_cubin_size(handle), link.get_linked_cubin, handle)
        log = _read(link.get_info_log_size(handle), link.get_info_log, handle).decode(errors="replace")
    except link.nvJitLinkError as error:
        log = _read(link.get_error_log_size(handle), link.get_error_log, handle).decode(errors="replace")
        raise _refusal(log or str(error), ptx, debug) from None
    finally:
        link.destroy(handle)
    registers, spilled = (
        max(map(int, re.findall(p, log)), default=0) for p in (r"Used (\d+) reg", r"(\d+) bytes spill st")
    )
    return Cubin(code, registers, spilled // 4, [note.strip("\0 ") for note in re.findall(r"\(C75\d\d\).*", log)])


def _refusal(log: str, ptx: str, debug: DebugTable) -> CompilationError:
    """Follows the line info back to the kernel."""
    found = _COMPLAINT.search(log)
    error = CompilationError(f"the assembler refused this code: {found[2] if found else log.strip(chr(0))}")
    if found and found[1]:
        columns = re.findall(r"\.loc\s+\d+ \d+ ([1-9]\d*)", "\n".join(ptx.splitlines()[: int(found[1])]))
        for frame in reversed(debug.sites[int(columns[-1]) - 1].frames if columns else ()):
            error.location = Location(frame.file, frame.line, 0, frame.function, error.location)
    return error
