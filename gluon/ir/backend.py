"""What the portable packages ask of a vendor."""

from __future__ import annotations

import dataclasses
import enum
import os
import sys
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, Any, ClassVar, Generic, NamedTuple, Protocol, TypeVar

from gluon.core.errors import CompilationError, CompilationWarning
from gluon.core.target import Target as Target
from gluon.layouts import gf2

if TYPE_CHECKING:
    from gluon.ir.channels import Channels
    from gluon.ir.declare import OpKind
    from gluon.ir.nodes import Module, Op
    from gluon.ir.products import Product as MatrixProduct
    from gluon_runtime.program import Program

Product = TypeVar("Product", "Module", str, bytes)
Plan = TypeVar("Plan")  # `gluon.passes.Plan`, which this package cannot name


class Observer(Protocol):
    def __call__(self, stage: str, product: Product, /) -> Product | None:
        """Gets what a stage made. What it returns, if anything, replaces that."""


class Phase(enum.Enum):
    """Where in the list of passes a back end may add its own. Each says what holds at its end."""

    INLINE = enum.auto()  # calls are inlined, and layouts may still be open
    LAYOUTS = enum.auto()  # every tile has a layout
    CLEAN_UP = enum.auto()
    AGENTS = enum.auto()  # the last in which the module is TTGIR for Triton, and so the stage "ttgir"
    MACHINE = enum.auto()  # operations are those that the back end lowers
    PREPARE = enum.auto()  # `Backend.prepare` has run
    MEMORY = enum.auto()  # buffers and barriers are placed, so a pass may add no value and no use of shared memory
    INSTRUMENT = enum.auto()  # the same holds, and every wait is in its final place


class Pass(NamedTuple):
    """`run` changes the module that it gets first. It also gets `target`, `backend` or `options`, if it names them."""

    name: str  # of the stage after it, in dumps and hooks
    run: Callable[..., Any]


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
    num_stages: int | None = None  # only where the compiler `schedules`; other kernels are pipelined by their authors
    maxnreg: int | None = None
    enable_fp_fusion: bool = True
    debug: bool = False
    extern_libs: tuple[tuple[str, str], ...] = ()
    launch_cooperative_grid: bool = False
    launch_pdl: bool = False
    choose_layouts: bool = False  # for the tiles that have none
    schedule: bool = False  # as `choose_layouts` does, but for a kernel with its own layouts
    sanitize: bool = False  # compiles checks into the kernel
    profile: bool = False  # compiles a timeline into it, as `gluon.profile()` does by itself

    @property
    def schedules(self) -> bool:
        """Whether the compiler pipelines the loops of products, and lets the products run on."""
        return self.choose_layouts or self.schedule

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


class Backend(ABC, Generic[Plan]):
    """One vendor's compiler for one target. Making one declares its operations and loads no LLVM."""

    targets: ClassVar[Mapping[str, Target]]
    options_class: ClassVar[type[Options]] = Options
    instruments: ClassVar[bool] = False  # whether its lowering honours the options `profile` and `sanitize`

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
        if (options.profile or options.sanitize) and not self.instruments:
            raise CompilationError(f"the back end for {self.target.name} can neither profile nor sanitize kernels")
        options.check(self.target)
        if options.choose_layouts and options.num_ctas != 1:
            text = f"num_ctas={options.num_ctas} has no effect where the compiler chooses layouts: a program is one CTA"
            warnings.warn(text, CompilationWarning, stacklevel=2)
            return dataclasses.replace(options, num_ctas=1)
        return options

    @property
    def async_fence(self) -> OpKind | None:
        """The fence that must part the threads' accesses to a buffer from an asynchronous unit's write to it."""
        return None

    def channels(self) -> Channels | None:
        """How the agents of `gl.pipeline` hand buffers to one another, if the target can run them at once."""
        return None

    def product(self, dot: Op, site: Site, options: Options, chained: bool) -> MatrixProduct | None:
        """The matrix instruction for a `tt.dot` with open layouts. It is `chained` if it feeds or follows another."""
        return None

    @abstractmethod
    def fingerprint(self, options: Options) -> str:
        """Changes whenever the toolchain or a linked library does."""

    @classmethod
    def relative(cls, name: str) -> Target | None:
        """For the name of a chip that is not among `targets`, one of its family that is."""
        return None

    @classmethod
    def how_to_substitute(cls, name: str) -> str:
        """For the name of a chip that is not among `targets`, how to name one whose code it runs."""
        return ""

    def is_serialized(self, compiled: Compiled) -> bool:
        """Whether the assembler has undone the overlap of some products."""
        return False

    def passes(self) -> Mapping[Phase, Sequence[Pass]]:
        """Its own passes. They run after the portable ones of their phase."""
        return {}

    def spell_out(self, module: Module) -> bool:
        """Short for a pass just before the stage `ttgir`. If it says that it changed anything, a clean-up follows."""
        return False

    def prepare(self, module: Module, options: Options) -> None:
        """Short for one pass, named "prepare", just before memory is planned."""

    @abstractmethod
    def scratch_bytes(self, op: Op, site: Site) -> int:
        """The shared memory that the lowering of `op` uses for itself, aligned to 128 bytes.

        Such a lowering writes, synchronizes the partition, and reads, as often as it likes. It leaves the barrier
        before its first write and the one after its last read to the barrier pass.
        """

    @abstractmethod
    def lower(self, module: Module, plan: Plan, options: Options, observe: Observer) -> Compiled:
        """Takes a finished module and its `gluon.passes.Plan` down to a binary."""
