"""Changes to the final PTX that steer ptxas clear of its faults."""

from __future__ import annotations

import re

_DEBUG = re.compile(r",\s*debug\b")
_PRODUCT = re.compile(r"^\t(?:mul|mad)\.lo\.s32 \t(%r\d+), (%r\d+), (%r\d+)(?:, (\S+))?;", re.MULTILINE)
_ARGUMENT = re.compile(r"^\tld\.param\.b32 \t(%r\d+),", re.MULTILINE)
_SCALING = re.compile(r"mul\.wide\.([su])32\s+(%rd\d+), (%r\d+), (2|4|8|16|32|64|128|256|512|1024);")


def for_assembly(ptx: str) -> str:
    ptx = _DEBUG.sub("", ptx, count=1)  # which would turn the assembler's optimizer off
    unknown = _unknown_factors(ptx)
    return _PRODUCT.sub(lambda found: found[0] if unknown & {found[2], found[3]} else _widened(found), ptx)


def without_wide_products(ptx: str) -> str:
    """See workarounds.PTXAS_STALLS_WGMMAS."""
    return _SCALING.sub(_shifted, ptx) if "wgmma.mma_async" in ptx else ptx


def _shifted(scaling: re.Match[str]) -> str:
    sign, result, index, bits = *scaling.groups()[:3], int(scaling[4]).bit_length() - 1
    halves = f"shl.b32 low, {index}, {bits}; shr.{sign}32 high, {index}, {32 - bits}"
    return f"{{ .reg .b32 low, high; {halves}; mov.b64 {result}, {{low, high}}; }}"


def _unknown_factors(ptx: str) -> set[str]:
    """No bit of an argument is known, unless its register is also written elsewhere."""
    factors = {factor for _, a, b, _ in _PRODUCT.findall(ptx) for factor in (a, b)}
    return {factor for factor in factors.intersection(_ARGUMENT.findall(ptx)) if ptx.count(f"\t{factor},") == 1}


def _widened(product: re.Match[str]) -> str:
    """See workarounds.PTXAS_MAKES_ODD_PRODUCTS_EVEN."""
    result, a, b, addend = product.groups()
    last = f"add.s32 {result}, low, {addend}" if addend else f"mov.b32 {result}, low"
    return f"\t{{ .reg .b64 wide; .reg .b32 low; mul.wide.u32 wide, {a}, {b}; cvt.u32.u64 low, wide; {last}; }}"
