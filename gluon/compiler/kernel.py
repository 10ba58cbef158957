"""What compiling gives: a kernel that can be launched, saved and looked into."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any, cast

from gluon.core.vendors import find_vendor
from gluon.ir.backend import Compiled, Options
from gluon.language.constants import translated
from gluon_runtime import TensorDescriptor
from gluon_runtime.dispatch import Plan, Unpacked
from gluon_runtime.kernel import Binding, Fixed, Kernel, Parameter
from gluon_runtime.operands import Operand
from gluon_runtime.program import Param

if TYPE_CHECKING:
    from gluon.compiler.report import Report


class Stages(Mapping[str, Any]):
    """The code at each stage, in order: "source" (the front end's TTGIR), the TTGIR after each pass, "ttgir", "llir",
    and then "ptx" and "cubin", or "amdgcn" and "hsaco". The passes are run again when one of them is asked for.
    """

    def __init__(self, source: str, final: dict[str, Any], trace: Callable[[], dict[str, str]]) -> None:
        self._known = {"source": source, **final}
        self._trace = trace

    @cached_property
    def _all(self) -> dict[str, Any]:
        passes = {stage: text for stage, text in self._trace().items() if stage not in self._known}
        return {"source": self._known["source"], **passes, **self._known}

    def __getitem__(self, stage: str) -> Any:
        if stage in self._known:
            return self._known[stage]
        if stage not in self._all:
            raise KeyError(f"there is no stage {stage!r}; the stages are {', '.join(self._all)}")
        return self._all[stage]

    def __iter__(self) -> Iterator[str]:
        return iter(self._all)

    def __len__(self) -> int:
        return len(self._all)

    def __repr__(self) -> str:
        return f"<stages {', '.join(self)}>"


class CompiledKernel(Kernel):
    """A kernel with all that the compiler knows of it. Launches and `gluon.compile` return one.

    `kernel[grid](*args)` launches it, and `save(path)` stores it. `n_regs`, `n_spills`, `metadata` and `warnings`
    describe it.

    Args:
        compiled, signature: What the back end made, and what launches are checked against.
        asm: The code at each stage, such as `asm["ttgir"]` and `asm["ptx"]`.
        options: The launch options that it was compiled with.
        key: The name of its entry in the disk cache, which is kept as `hash`.
        timed: A function that compiles the same kernel with a timeline, for `gluon.profile`.
    """

    is_current: Callable[[], bool] | None = None  # whether the globals that it read are unchanged, if any can change

    def __init__(
        self,
        compiled: Compiled,
        signature: tuple[Parameter, ...] | None,
        asm: Stages,
        options: Options,
        key: str,
        timed: Callable[[], CompiledKernel] | None = None,
    ) -> None:
        super().__init__(compiled.program, signature)
        self.asm, self.options, self.hash = asm, options, key
        self.warnings = compiled.warnings
        self._compiled = compiled
        self._compile_timed = timed

    def _match(self, name: str, binding: Binding, value: Any, params: Iterator[Param], out: list[Operand]) -> Plan:
        """Takes what a launch of the function takes: other libraries' objects, and descriptors without a layout."""
        value = value if isinstance(binding, Fixed) else translated(value)
        if not (isinstance(binding, tuple) and isinstance(value, TensorDescriptor)):
            return super()._match(name, binding, value, params, out)
        from gluon.compiler.descriptors import unpacker_for

        unpack = unpacker_for(with_tma=not isinstance(binding[-1], Fixed))
        return Unpacked(unpack, cast(list[Plan], super()._match(name, binding, unpack(value), params, out)))

    def __reduce__(self) -> tuple[Any, ...]:
        return CompiledKernel, (self._compiled, self.signature, self.asm, self.options, self.hash, self._compile_timed)

    @cached_property
    def _timed(self) -> CompiledKernel:
        return self._compile_timed() if self._compile_timed and not self._has_timeline else self

    def _with_timeline(self) -> CompiledKernel:
        return self._timed

    def _init_handles(self) -> None:
        """Triton's users call this before they read `n_regs`, which here is known already."""

    def report(self) -> Report:
        """Registers, occupancy, the memory map, and by source line the barriers, conversions and vector widths."""
        from gluon.compiler.report import Report

        return Report(self.metadata, find_vendor(self.metadata.target)[1], self._compiled.report, self.warnings)
