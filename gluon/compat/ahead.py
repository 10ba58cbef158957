"""`triton.compile(GluonASTSource(...))`: compiling ahead of a launch."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import gluon
from gluon.compat.driver import GPUTarget

_HINTS = {"tt.divisibility": ":{}", "tt.pointer_range": ":2gb"}


@dataclass
class GluonASTSource:
    """`attrs` has hints for parameters, by position: `{(0,): [["tt.divisibility", 16]]}`."""

    fn: gluon.JITFunction
    signature: Mapping[str, Any]
    constexprs: Mapping[Any, Any] | None = None
    attrs: Mapping[tuple[int, ...], Any] | None = None

    def hinted(self, path: tuple[int, ...], entry: Any) -> Any:
        if isinstance(entry, tuple):
            return tuple(self.hinted((*path, position), item) for position, item in enumerate(entry))
        hints = () if entry == "constexpr" else (self.attrs or {}).get(path, ())
        return entry + "".join(_HINTS.get(name, "").format(value) for name, value in hints)


def compile(src: GluonASTSource, target: Any = None, options: Mapping[str, Any] | None = None) -> gluon.CompiledKernel:
    if not isinstance(src, GluonASTSource):
        return gluon.compile(src, target=_name_of(target), **(options or {}))
    position = {name: index for index, name in enumerate(src.fn.arg_names)}
    signature = {name: src.hinted((position.get(name, -1),), entry) for name, entry in src.signature.items()}
    return gluon.compile(src.fn, signature, src.constexprs, _name_of(target), **(options or {}))


def _name_of(target: Any) -> str | None:
    return target and GPUTarget(target.backend, target.arch, target.warp_size).target
