"""C's `printf`, for kernels that print."""

from __future__ import annotations

import re
import struct
from collections.abc import Callable

_CONVERSION = re.compile(r"%([-+ #0]*\d*(?:\.\d*)?)(hh|h|ll|l|z|j|t)?([diuoxXcpsfFeEgGaA%])")


def _string(data: bytes) -> str:
    return data.partition(b"\0")[0].decode(errors="replace")


def format_c(template: bytes, arguments: bytes, read: Callable[[int], bytes], slot: int = 1) -> str:
    """Each argument is aligned to its size, or to `slot` if that is more. `read` gives the bytes from an address on."""
    position = 0

    def take(code: str) -> int | float:
        nonlocal position
        size = struct.calcsize(code)
        room = max(size, slot)
        position = -(-position // room) * room + room
        return struct.unpack(code, arguments[position - room :][:size].ljust(size, b"\0"))[0]

    def convert(match: re.Match[str]) -> str:
        flags, length, letter = match.groups()
        if letter == "%":
            return "%"
        if letter == "p":
            return f"{take('Q'):#x}"
        if letter == "s":
            return f"%{flags}s" % _string(read(int(take("Q"))))
        if letter in "fFeEgGaA":
            return float(take("d")).hex() if letter in "aA" else f"%{flags}{letter}" % take("d")
        code = "i" if length in (None, "h", "hh") else "q"
        return f"%{flags}{letter}" % take(code if letter in "di" else code.upper())

    return _CONVERSION.sub(convert, _string(template))
