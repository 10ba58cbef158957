"""Strings, names and numbers as MLIR writes them."""

from __future__ import annotations

import math
import re
from functools import lru_cache

from gluon.core.dtypes import DType, float8e4nv

BARE_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_$.]*")
_ESCAPES = {b"n": b"\n", b"t": b"\t", b'"': b'"', b"\\": b"\\"}


@lru_cache(maxsize=1024)
def quote(text: str) -> str:
    data = text.encode(errors="surrogateescape")
    return '"' + "".join(chr(b) if 32 <= b < 127 and b not in b'"\\' else f"\\{b:02X}" for b in data) + '"'


def unquote(text: str) -> str:
    data = text[1:-1].encode(errors="surrogateescape")
    data = re.sub(rb'\\([0-9A-Fa-f]{2}|[nt"\\])', lambda m: _ESCAPES.get(m[1]) or bytes([int(m[1], 16)]), data)
    return data.decode(errors="surrogateescape")


def bare_or_quoted(name: str) -> str:
    return name if BARE_NAME.fullmatch(name) else quote(name)


@lru_cache(maxsize=4096)
def escape_value_name(name: str) -> str:
    """An SSA name is ASCII, and ours end in ".1", ".2" where they would repeat. Other characters become $hex$."""
    return re.sub(r"^[0-9]|[^A-Za-z0-9_.]|\.(?=[0-9]+$)", lambda m: f"${ord(m[0]):x}$", name)


def unescape_value_name(text: str) -> str:
    if text.isdigit():
        return ""
    return re.sub(r"\$([0-9a-f]{1,5})\$", lambda m: chr(int(m[1], 16)), re.sub(r"\.[0-9]+$", "", text))


def float_text(value: float, dtype: DType) -> str:
    """MLIR wants a point in every float, and the bits of one that is not finite."""
    if math.isfinite(value):
        text = repr(value)
        return text if "." in text else text.replace("e", ".0e")
    sign = 1 << dtype.primitive_bitwidth - 1
    if dtype.ir_name.endswith("FNUZ"):
        return f"0x{sign:X}"
    bits = sign - (1 << dtype.fp_mantissa_width)
    if dtype is float8e4nv:
        bits = sign - 1
    elif math.isnan(value):
        bits |= 1 << dtype.fp_mantissa_width - 1
    return f"0x{bits | sign * (math.copysign(1, value) < 0):X}"


def float_from_bits(bits: int, dtype: DType) -> float:
    sign, one = 1 << dtype.primitive_bitwidth - 1, 1 << dtype.fp_mantissa_width
    exponent, mantissa = divmod(bits % sign, one)
    if dtype.ir_name.endswith("FNUZ"):
        special = math.nan if bits == sign else None
    elif dtype is float8e4nv:
        special = math.nan if bits % sign == sign - 1 else None
    else:
        special = None if exponent < sign // one - 1 else math.nan if mantissa else math.inf
    scale = max(exponent, 1) - dtype.exponent_bias - dtype.fp_mantissa_width
    return math.copysign(special or math.ldexp(mantissa + one * bool(exponent), scale), -1 if bits & sign else 1)
