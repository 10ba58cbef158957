"""`gluon.jit` with the attributes and options that Triton's kernels have."""

from __future__ import annotations

import ast
import hashlib
import inspect
import itertools
import linecache
import textwrap
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from types import ModuleType
from typing import Any

import gluon
import gluon.language as gl
from gluon.compat import options
from gluon.compat.kernels import CompiledKernel
from gluon.compat.patching import Accepting
from gluon.compat.redefining import adopt_parameters, redefine
from gluon.compat.translation import translate

_edits = itertools.count()


@dataclass(frozen=True)
class KernelParam:
    num: int
    name: str
    default: Any
    annotation: str
    is_constexpr: bool
    do_not_specialize: bool
    do_not_specialize_on_alignment: bool

    @property
    def has_default(self) -> bool:
        return self.default is not inspect.Parameter.empty

    @property
    def is_const(self) -> bool:
        return self.annotation == "const" or self.annotation.startswith("*k")

    @property
    def annotation_type(self) -> str:
        return "" if self.is_constexpr or self.annotation == "const" else self.annotation


def _spelled(annotation: Any) -> str:
    if annotation is inspect.Parameter.empty:
        return ""
    if isinstance(annotation := translate(annotation), gl.dtype):
        return annotation.short_name
    return str(getattr(annotation, "__name__", annotation)).rpartition(".")[2]


class GluonJITFunction(gluon.JITFunction, metaclass=Accepting):
    """A `JITFunction` with the constructor, attributes and launch options of Triton's.

    `@gluon.jit` makes these in files that run under `gluon.compat`. `isinstance` also accepts any `JITFunction`.

    Args:
        fn, version, do_not_specialize, do_not_specialize_on_alignment, debug, noinline, repr, launch_metadata: As for
            `gluon.jit`.
    """

    also = (gluon.JITFunction,)

    def __init__(
        self,
        fn: Callable[..., Any],
        version: Any = None,
        do_not_specialize: Any = None,
        do_not_specialize_on_alignment: Any = None,
        debug: bool | None = None,
        noinline: bool | None = None,
        repr: Callable[..., str] | None = None,
        launch_metadata: Callable[..., Any] | None = None,
    ) -> None:
        super().__init__(fn, do_not_specialize or (), do_not_specialize_on_alignment or (), debug, bool(noinline))
        self.version, self.debug, self._repr, self.launch_metadata = version, debug, repr, launch_metadata
        self.module, self.__globals__ = fn.__module__, fn.__globals__
        self.pre_run_hooks: list[Callable[..., Any]] = []
        # By the device's index. The first item has the kernels that were compiled, by their hash.
        self.device_caches: dict[int, tuple[dict[str, Any], ...]] = defaultdict(lambda: ({}, {}))

    def launch_keywords(self, keywords: dict[str, Any]) -> dict[str, Any]:
        return options.for_launch(keywords, self.arg_names)

    def adopt(self, kernel: gluon.CompiledKernel, device: gluon.Device) -> CompiledKernel:
        adopted = self.device_caches[device.index][0][kernel.hash] = CompiledKernel.of(kernel)
        return adopted

    def __getitem__(self, grid: Any) -> Callable[..., Any]:
        if self.pre_run_hooks or type(self).run is not _RUN or "run" in vars(self):
            return partial(self.run, grid=grid, warmup=False)
        return super().__getitem__(grid)

    def run(self, *args: Any, grid: Any, warmup: bool = False, **kwargs: Any) -> Any:
        for hook in self.pre_run_hooks:
            hook(*args, **kwargs)
        return self.warmup(*args, **kwargs) if warmup else super().__getitem__(grid)(*args, **kwargs)

    def add_pre_run_hook(self, hook: Callable[..., Any]) -> None:
        self.pre_run_hooks.append(hook)

    def is_gluon(self) -> bool:
        return True

    def repr(self, specialization: Any) -> str:
        return self._repr(specialization) if self._repr else self.name

    @cached_property
    def params(self) -> list[KernelParam]:
        return [
            KernelParam(
                *(num, name, parameter.default, _spelled(parameter.annotation), name in self.constexpr_params),
                do_not_specialize=bool({num, name} & self.do_not_specialize),
                do_not_specialize_on_alignment=bool({num, name} & self.do_not_specialize_on_alignment),
            )
            for num, (name, parameter) in enumerate(self.signature.parameters.items())
        ]

    @property
    def constexprs(self) -> list[int]:
        return [param.num for param in self.params if param.is_constexpr]

    @property
    def src(self) -> str:
        return textwrap.dedent(super().src)

    @property
    def starting_line_number(self) -> int:
        return self.fn.__code__.co_firstlineno

    def parse(self) -> ast.Module:
        return ast.parse(self.src)

    def get_capture_scope(self) -> dict[str, Any]:
        return _scope(self.fn)

    @property
    def cache_key(self) -> str:
        """Changes with the source of the kernel and of the functions that it names, and with their constexprs."""
        return hashlib.sha256("\n".join(_dependencies(self, set())).encode()).hexdigest()

    def _unsafe_update_src(self, new_src: str) -> None:
        """Test suites and generators of kernels fill in a kernel's text with this."""
        file = f"<edit {next(_edits)} of {self.name}>"
        linecache.cache[file] = len(new_src), None, new_src.splitlines(keepends=True), file
        definition: Any = ast.parse(new_src, file).body[0]
        fn, before = redefine(self.fn, definition, file), dict(vars(self))
        if _parameters(fn) != _parameters(self.fn):
            adopt_parameters(fn, definition)  # the function was only a placeholder
        vars(self).clear()
        names = inspect.signature(GluonJITFunction).parameters.keys() - {"fn", "repr"}
        GluonJITFunction.__init__(self, fn, repr=before["_repr"], **{name: before[name] for name in names})
        self.default_options = before["default_options"]


def _parameters(fn: Any) -> tuple[str, ...]:
    return tuple(fn.__code__.co_varnames[: fn.__code__.co_argcount])


_RUN = GluonJITFunction.run


def _scope(fn: Any) -> dict[str, Any]:
    return fn.__globals__ | inspect.getclosurevars(fn).nonlocals


def _dependencies(function: Any, seen: set[int]) -> Iterator[str]:
    seen.add(id(function))
    yield function.src
    code, scope = function.fn.__code__, _scope(function.fn)
    names = [*code.co_names, *code.co_freevars]
    values = [scope[name] for name in names if name in scope]
    values += [vars(module).get(name) for module in values if type(module) is ModuleType for name in names]
    for value in values:
        if isinstance(value, gl.constexpr):
            yield repr(value)
        elif isinstance(value, gluon.JITFunction) and id(value) not in seen:
            yield from _dependencies(value, seen)


def jit(
    fn: Callable[..., Any] | None = None,
    *,
    version: Any = None,
    repr: Callable[..., str] | None = None,
    launch_metadata: Callable[..., Any] | None = None,
    do_not_specialize: Any = None,
    do_not_specialize_on_alignment: Any = None,
    debug: bool | None = None,
    noinline: bool | None = None,
) -> Any:
    def decorate(function: Callable[..., Any]) -> GluonJITFunction:
        unspecialized = do_not_specialize, do_not_specialize_on_alignment
        return GluonJITFunction(function, version, *unspecialized, debug, noinline, repr, launch_metadata)

    return decorate if fn is None else decorate(fn)
