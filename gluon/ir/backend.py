"""What the portable rooms ask of a vendor."""

from __future__ import annotations

import dataclasses
import os
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import TYPE_CHECKING, Any, ClassVar

from gluon.core.errors import CompilationError
from gluon.layouts import gf2

if TYPE_CHECKING:
    from gluon.ir.channels import Channels
    from gluon.ir.declare import OpKind
    from gluon.ir.nodes import Module, Op
    from gluon_runtime.program import Program

FRUGAL = "glx.frugal"  # tags an operation that must take as little scratch memory as it can
Observer = Callable[[str, Any], Any]  # gets each stage's name and product; what it returns, if anything, replaces it


@dataclass(frozen=True)
class Target:
    """One chip, as data."""

    name: str
    vendor: str
    warp_size: int
    shared_bytes: int
    features: frozenset[str] = frozenset()
    banks: int = 32
    max_threads: int = 1024
    max_ctas: int = 1
    specializes_on_range: bool = False  # whether code depends on an array lying within 2 GiB
    # For features that it lacks, who has them: {"wgmma": "sm_90 (Hopper)"}
    elsewhere: Mapping[str, str] = field(default_factory=dict, compare=False)

    def require(self, feature: str, user: str) -> None:
        if feature not in self.features:
            home = self.elsewhere.get(feature, "another vendor's GPU")
            raise CompilationError(f"{user} is not supported on the target {self.name}: it needs {home}")


@dataclass(frozen=True)
class Site:
    """Where an operation runs: a type rule that declares `site` gets this."""

    target: Target
    num_warps: int  # of the partition
    num_ctas: int = 1


@dataclass(frozen=True)
class Options:
    """The launch options that every target takes. All of them are part of the cache key."""

    num_warps: int = 4
    num_ctas: int = 1
    num_stages: int | None = None  # accepted for ported launches; authors pipeline by hand
    maxnreg: int | None = None
    enable_fp_fusion: bool = True
    debug: bool = False
    extern_libs: tuple[tuple[str, str], ...] = ()
    launch_cooperative_grid: bool = False
    launch_pdl: bool = False

    def library_stamps(self) -> list[tuple[int, int]]:
        """What changes when one of `extern_libs` does."""
        try:
            return [(stat.st_size, stat.st_mtime_ns) for stat in (os.stat(path) for _, path in self.extern_libs)]
        except OSError as error:
            raise CompilationError(f"cannot read {error.filename}, which extern_libs names: {error.strerror}") from None

    def check(self, target: Target) -> None:
        most = target.max_threads // target.warp_size
        for name, limit in (("num_warps", most), ("num_ctas", target.max_ctas)):
            value = getattr(self, name)
            if not isinstance(value, int) or not gf2.is_power_of_two(value) or value > limit:
                raise CompilationError(
                    f"{name} must be a power of two, at most {limit} on {target.name}, not {value!r}"
                )


@dataclass
class Compiled:
    program: Program
    asm: dict[str, Any]  # the stages after TTGIR, as text or bytes
    report: dict[str, Any]  # plain data for `compiled.report()`
    warnings: list[str]


@cache
def installed_wheels(prefixes: tuple[str, ...]) -> list[str]:
    """Names and versions, for a fingerprint. They come from the folders' names, as importing takes much longer."""
    folders = [folder for folder in sys.path if os.path.isdir(folder) and os.access(folder, os.R_OK)]
    return [name for folder in folders for name in sorted(os.listdir(folder)) if name.startswith(prefixes)]


def _libraries(given: Any) -> tuple[tuple[str, str], ...]:
    try:
        return tuple(sorted((name, os.fspath(path)) for name, path in dict(given).items()))
    except (TypeError, ValueError):
        raise CompilationError(f"extern_libs must be a dict from names to paths, not {given!r}") from None


class Backend(ABC):
    """One vendor's compiler for one target. Making one declares its operations and loads no LLVM."""

    targets: ClassVar[Mapping[str, Target]]
    options_class: ClassVar[type[Options]] = Options

    def __init__(self, target: Target) -> None:
        self.target = target

    @property
    def option_names(self) -> frozenset[str]:
        return frozenset(option.name for option in dataclasses.fields(self.options_class))

    def options(self, **given: Any) -> Options:
        if unknown := sorted(given.keys() - self.option_names):
            known = ", ".join(sorted(self.option_names))
            raise CompilationError(f"{unknown[0]} is not an option of {self.target.name}", f"the options are {known}")
        given = {name: value for name, value in given.items() if value is not None}
        for option in dataclasses.fields(self.options_class):
            if isinstance(option.default, bool) and given.get(option.name, False) not in (False, True):
                raise CompilationError(f"{option.name} must be True or False, not {given[option.name]!r}")
        if "extern_libs" in given:
            given["extern_libs"] = _libraries(given["extern_libs"])
        options = self.options_class(**given)
        options.check(self.target)
        return options

    @property
    def async_fence(self) -> OpKind | None:
        """The fence that must part the threads' accesses to a buffer from an asynchronous unit's write to it."""
        return None

    def channels(self) -> Channels | None:
        """How the agents of a pipeline hand buffers to one another, if the target can run them at once."""
        return None

    @abstractmethod
    def fingerprint(self, options: Options) -> str:
        """Changes whenever the toolchain or a linked library does."""

    def spell_out(self, module: Module) -> bool:
        """Rewrites what Triton compiles only in another form, just before the stage `ttgir`. Says whether it did."""
        return False

    def prepare(self, module: Module, options: Options) -> None:  # noqa: B027
        """The vendor's own passes. They run after the portable clean-up, and before memory is planned."""

    @abstractmethod
    def scratch_bytes(self, op: Op, site: Site) -> int:
        """The shared memory that the lowering of `op` uses for itself, aligned to 128 bytes.

        Such a lowering writes, synchronizes the partition, and reads, as often as it likes. It leaves the barrier
        before its first write and the one after its last read to the barrier pass.
        """

    @abstractmethod
    def lower(self, module: Module, plan: Any, options: Options, observe: Observer) -> Compiled:
        """Takes a finished module and its `gluon.passes.Plan` down to a binary."""
