"""Builds the module of one kernel: its entry function, the calls inside it, and the errors that come out."""

from __future__ import annotations

import re
import sys
import traceback
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from types import FunctionType, MethodType
from typing import Any

from gluon import language, settings
from gluon.core.errors import CompilationError
from gluon.core.location import Location
from gluon.frontend import limits
from gluon.frontend.frames import hints
from gluon.frontend.outside import Outside, is_library
from gluon.frontend.specs import Spec, declare, ones
from gluon.frontend.statements import Statements, constants_in
from gluon.ir import ops
from gluon.ir.backend import Options, Site, Target
from gluon.ir.builder import Builder
from gluon.ir.nodes import Block, Function, Module, Value
from gluon.ir.types import DescriptorType
from gluon.language.constants import ConstexprFunction, Tuple, unwrap
from gluon.language.context import Context, active, builder
from gluon.language.source import SourceFunction
from gluon.language.values import describe, fingerprint, handles, rebuild

_WRONG_KIND = re.compile(r" (must be an?|needs a pointer) .*, not ")


@dataclass
class Generated:
    module: Module
    is_current: Callable[[], bool] | None  # whether all outside the arguments that shaped the module is unchanged


def generate(
    fn: SourceFunction,
    arguments: Mapping[str, Spec],
    target: Target,
    options: Options,
    start: Callable[..., Generator] | None = None,
) -> Generated:
    """The TTGIR of a kernel, with every call inlined except those of `noinline` functions.

    An argument of 1 is a run-time number like any other, unless the kernel compiles only if it is a constant.
    `start` makes the generator, for a tool that watches it.
    """
    attempt = partial(_generate, start or Generator, fn, arguments, target, options)
    constants = [one for name, spec in arguments.items() for one in ones(name, spec)]
    try:
        return attempt([])
    except CompilationError:
        if not constants:
            raise
    generated = attempt(constants)
    for name in constants if len(constants) > 1 else ():
        with suppress(CompilationError):
            generated = attempt(fewer := [other for other in constants if other != name])
            constants = fewer
    return generated


def _generate(
    start: Callable[..., Generator],
    fn: SourceFunction,
    arguments: Mapping[str, Spec],
    target: Target,
    options: Options,
    constant_ones: list[str],
    may_estimate: bool = True,
) -> Generated:
    location = Location(fn.file, fn.tree.lineno, fn.tree.col_offset, fn.name)
    entry = Function(_symbol(fn.name), Block(), public=True, location=location)
    module = Module(target.name, options.num_warps, target.warp_size, options.num_ctas, options.maxnreg)
    module.functions[entry.name] = entry
    generator = start(module, entry, Site(target, options.num_warps, options.num_ctas), options)
    generator.may_estimate = may_estimate and start is Generator  # a tool has to see every call
    with generator.activated():
        values = {name: declare(entry, name, spec, constant_ones) for name, spec in arguments.items()}
        generator.outside.watch(*values.values())
        generator.check_arguments()
        generator.frame(generator, fn, None).run(values)
        generator.builder.location = location
        generator.builder(ops.return_, [])
    if generator.has_estimated:  # and the kernel is within the limit after all
        return _generate(start, fn, arguments, target, options, constant_ones, may_estimate=False)
    return Generated(module, generator.outside.is_current())


def _symbol(name: str) -> str:
    """Assemblers only take ASCII."""
    return re.sub(r"[^A-Za-z0-9_]", lambda match: f"_u{ord(match[0]):04x}", name)


class Generator(Context):
    frame = Statements  # builds the body of one call

    def __init__(self, module: Module, entry: Function, site: Site, options: Options) -> None:
        super().__init__(Builder(entry.body, site, entry.location), entry, options)
        self.module = module
        self.outside = Outside()
        self.depth = 0  # of calls
        self.nesting = 0  # of regions
        self.unrolling = 1  # how often the current statement is being repeated
        self.named_at_depth: dict[Value, int] = {}
        self.may_estimate = self.has_estimated = False
        self._recursions: dict[Hashable, tuple[int, Any]] = {}  # the work and the result of each
        self._outlined: dict[Hashable, tuple[Function, Any]] = {}

    @contextmanager
    def activated(self) -> Iterator[None]:
        """Points builtins at this generator, and gives every exception the line that was being built."""
        token, frames = active.set(self), sys.getrecursionlimit()
        sys.setrecursionlimit(max(frames, limits.PYTHON_FRAMES))
        try:
            yield
        except CompilationError as error:
            error.location = _without_repeats(error.location or _python_frames(error, self.builder.location))
            raise error.with_traceback(None) from None
        except RecursionError as error:
            cause = "the recursion or nesting here exceeds Python's limit"
            raise CompilationError(cause, location=_python_frames(error, self.builder.location)) from None
        except Exception as error:
            cause = f"{type(error).__name__}: {error}".removesuffix(": ")
            raise CompilationError(cause, location=_python_frames(error, self.builder.location)) from error
        finally:
            active.reset(token)
            sys.setrecursionlimit(frames)

    def check_arguments(self) -> None:
        target, args, end = self.builder.site.target, self.function.body.args, 0
        for arg in args:
            if isinstance(arg.type, DescriptorType):
                target.require("descriptors", f"the tensor descriptor `{arg.name}`")
            size, alignment = (128, 64) if isinstance(arg.type, DescriptorType) else (arg.type.itemsize,) * 2
            end += -end % alignment + size
        if target.max_argument_bytes and end > target.max_argument_bytes:
            raise CompilationError(
                f"the kernel's {len(args)} arguments take {end} bytes, which exceeds the limit of "
                f"{target.max_argument_bytes} on {target.name}",
                "put the values in an array, and load them in the kernel",
            )

    def count_step(self, foreseen: int = 0) -> None:
        self.work += 1
        if self.work + foreseen > limits.MAX_WORK:
            raise CompilationError(
                f"after unrolling and inlining, the kernel exceeds the limit of {limits.MAX_WORK} operations",
                "use range rather than static_range for long loops, and check that recursion ends soon",
            )

    def nest(self) -> None:
        self.nesting += 1
        if self.nesting > limits.MAX_NESTING:
            raise CompilationError(
                f"loops, branches and early returns are nested deeper than the limit of {limits.MAX_NESTING}",
                "check that recursion ends on a constexpr condition, and not on a run-time one",
            )

    @contextmanager
    def region(self, block: Block) -> Iterator[Block]:
        self.nest()
        with self.builder.inside(block):
            yield block
        self.nesting -= 1

    @contextmanager
    def unrolling_by(self, count: int) -> Iterator[None]:
        outer = self.unrolling
        self.unrolling *= max(count, 1)
        yield
        self.unrolling = outer

    def watch(self, fn: Callable[..., Any]) -> None:
        self.outside.watch(fn)

    def call(self, fn: Any, args: Sequence[Any], kwargs: Mapping[str, Any] | None = None) -> Any:
        kwargs = kwargs or {}
        if type(fn) is FunctionType:
            if not is_library(fn.__module__) and not hasattr(fn, "__gluon_builtin__"):
                fn = _at_compile_time(fn, (*args, *kwargs.values()))
        elif isinstance(fn, SourceFunction):
            return self._call_source(fn, _bind(fn, args, kwargs))
        elif isinstance(fn, MethodType):
            if isinstance(fn.__func__, SourceFunction):
                return self.call(fn.__func__, (fn.__self__, *args), kwargs)
            self.outside.watch(fn, *args, *kwargs.values())
        elif not callable(fn):
            raise hints().not_callable(fn, bool(args or kwargs), self.builder.site.target)
        elif handles(tuple(args)) and (type(fn).__module__ or "").startswith(("numpy", "torch")):
            raise CompilationError(
                f"{fn.__name__} runs on the host, so it is not supported on run-time values",
                f"use gl.{fn.__name__}" if fn.__name__ in language.__all__ else "use the functions of gluon.language",
            )
        else:
            self.outside.watch(fn, *args, *kwargs.values())
        return unwrap(self._call_python(fn, args, kwargs))

    def _call_python(self, fn: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        location = self.builder.location
        try:
            return fn(*args, **kwargs)
        except TypeError as error:
            raise hints().wrong_arguments(fn, args, kwargs) or error from None
        except CompilationError as error:
            # An argument of the wrong kind has often only changed places with another.
            is_direct = self.builder.location is location and len(args) + len(kwargs) > 1
            if is_direct and not error.mend and is_library(fn.__module__) and _WRONG_KIND.search(error.cause):
                error.mend = hints().usage(fn)
            raise

    def _call_source(self, fn: SourceFunction, arguments: dict[str, Any]) -> Any:
        location = builder().location
        for name in fn.constexpr_params:
            arguments[name] = _as_constexpr(fn, name, arguments[name])
        self.depth += 1
        if self.depth > limits.MAX_CALL_DEPTH:
            raise CompilationError(
                f"calls are nested deeper than the limit of {limits.MAX_CALL_DEPTH}, at {fn.name}",
                "calls are inlined, so recursion must end on a constexpr condition",
            )
        if fn.noinline:
            result = self._call_outlined(fn, arguments)
        elif self.may_estimate and self.work > limits.MAX_WORK // 8 and location.function == fn.name:
            result = self._estimate_recursion(fn, arguments, location)
        else:
            result = self.frame(self, fn, location).run(arguments)
        self.depth -= 1
        self.builder.location = location
        return result

    def _estimate_recursion(self, fn: SourceFunction, arguments: dict[str, Any], location: Location) -> Any:
        """Counts a repeated call without building it, so that a recursion that doubles reaches the limit at once."""
        key, start = (fn, fingerprint(Tuple(arguments.values()))), self.work
        work, result = self._recursions.get(key, (0, None))
        if work > limits.MAX_WORK // 256:
            self.has_estimated = True
            self.work += work
            self.count_step()
        else:
            result = self.frame(self, fn, location).run(arguments)
            self._recursions[key] = self.work - start, result
        return result

    def _call_outlined(self, fn: SourceFunction, arguments: dict[str, Any]) -> Any:
        values, location = Tuple(arguments.values()), self.builder.location
        key = (
            fn,
            self.builder.site.num_warps,
            fingerprint(values),
            fingerprint(tuple((self.builder.tags or {}).items())),
        )
        if key not in self._outlined:
            self._outlined[key] = self._outline(fn, arguments)
        function, result = self._outlined[key]
        self.builder.location = location
        results = self.builder(ops.call, handles(values), callee=function.name, result=function.result_types)
        return rebuild(result, iter(results))

    def _outline(self, fn: SourceFunction, arguments: dict[str, Any]) -> tuple[Function, Any]:
        values, b = Tuple(arguments.values()), self.builder
        function = Function("", Block(handle.type for handle in handles(values)), noinline=True)
        function.location = Location(fn.file, fn.tree.lineno, fn.tree.col_offset, fn.name)
        if b.site.num_warps != self.module.num_warps:
            function.num_warps = b.site.num_warps
        caller, self.function = self.function, function
        with b.inside(function.body):
            own = rebuild(values, iter(function.body.args))
            result = self.frame(self, fn, b.location).run(dict(zip(arguments, own)))
            b(ops.return_, handles(result))
        self.function = caller
        function.result_types = [handle.type for handle in handles(result)]
        function.name = f"{_symbol(fn.name)}__{len(self.module.functions)}"
        self.module.functions[function.name] = function
        return function, result


def _at_compile_time(fn: FunctionType, args: tuple[Any, ...]) -> ConstexprFunction:
    """Triton runs a plain function on constants, if it is marked with `constexpr` or is found in a module."""
    if settings.current().strict_constexprs or handles(args):
        raise CompilationError(
            f"a kernel cannot call the plain Python function {fn.__name__}",
            "decorate it with @gluon.jit, or with @gluon.constexpr_function if it runs at compile time",
        )
    return ConstexprFunction(fn)


def _bind(fn: SourceFunction, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    code = fn.fn.__code__
    spec = fn.tree.args
    if not kwargs and len(args) == code.co_argcount and not (spec.vararg or spec.kwarg or spec.kwonlyargs):
        return dict(zip(code.co_varnames, args))
    try:
        bound = fn.signature.bind(*args, **kwargs)
    except TypeError:
        raise hints().wrong_arguments(fn, args, kwargs) from None
    bound.apply_defaults()
    return {name: unwrap(value) for name, value in bound.arguments.items()}


def _as_constexpr(fn: SourceFunction, name: str, value: Any) -> Any:
    if handles(value) and handles(value := constants_in(value)) and settings.current().strict_constexprs:
        raise CompilationError(
            f"the parameter `{name}` of {fn.name} is a gl.constexpr, but it gets {describe(value)}, which is known "
            "only at run time",
            "pass a constant, or take the annotation off the parameter",
        )
    return value


def _without_repeats(location: Location) -> Location:
    """Recursion would quote the same call a hundred times."""
    *inner, location = dict.fromkeys(link._replace(caller=None) for link in location.chain())
    for link in reversed(inner):
        location = link._replace(caller=location)
    return location


def _python_frames(error: BaseException, location: Location) -> Location:
    """`location`, continued into the user's Python that was running there, such as a constexpr function."""
    found: list[tuple[str, int, int, str]] = []
    for frame, line in traceback.walk_tb(error.__traceback__):
        module = frame.f_globals.get("__name__")
        if module == Statements.__module__:
            found.clear()  # the front end took over again, so `location` is further in
        elif not is_library(module):
            found.append((frame.f_code.co_filename, line, 0, frame.f_code.co_name))
    for link in dict.fromkeys(found):
        location = Location(*link, caller=location)
    return location
