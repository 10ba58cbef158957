"""`@gluon.jit`: a kernel that is specialized, compiled and launched by `kernel[grid](...)`."""

from __future__ import annotations

import importlib
import inspect
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import cached_property, partial
from types import MethodType, ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple, overload

from gluon import settings
from gluon.compiler.backends import find_backend
from gluon.core.errors import CompilationError, located
from gluon.core.location import Location
from gluon.language.context import active
from gluon.language.source import SourceFunction
from gluon_runtime import Device, LaunchError, native
from gluon_runtime.devices import choose_device
from gluon_runtime.dispatch import Call, Dispatcher, bind
from gluon_runtime.operands import freeze, unwrap

if TYPE_CHECKING:
    from gluon.compiler.build import Job
    from gluon.compiler.kernel import CompiledKernel
    from gluon.compiler.specialize import Arguments, Rule
    from gluon.frontend import Spec


INSTRUMENTS = frozenset({"profile", "sanitize"})  # options that a kernel's parameter of the same name does not set


def with_defaults(options: dict[str, Any]) -> dict[str, Any]:
    """Adds what the settings ask for."""
    return options | {"sanitize": True} if options.get("sanitize") is None and settings.sanitizes() else options


def _launcher_code(module: ModuleType) -> native.Code | None:
    from gluon.compiler.launcher import machine_code

    return machine_code(module)


native.compile_with(native.Compiler(settings.launches_natively, _launcher_code))


class _Entry(NamedTuple):
    kernel: CompiledKernel
    is_current: Callable[[], bool] | None  # whether the globals that it read are unchanged


class Request(NamedTuple):
    """A call that is bound and specialized."""

    call: Call
    arguments: Arguments
    device: Device
    specs: dict[str, Spec]
    options: dict[str, Any]
    key: Hashable


class JITFunction(SourceFunction):
    """A function in the kernel language, as `@gluon.jit` makes it. Kernels call it, and the host launches it.

    `kernel[grid](*args, **options)` launches it. `grid` is a tuple of up to three extents, or a function from the
    arguments by name to one.

    Args:
        fn: The Python function.
        do_not_specialize, do_not_specialize_on_alignment, debug, noinline, choose_layouts: As for `jit`.
    """

    def __init__(
        self,
        fn: Callable[..., Any],
        do_not_specialize: Iterable[str | int] = (),
        do_not_specialize_on_alignment: Iterable[str | int] = (),
        debug: bool | None = None,
        noinline: bool = False,
        choose_layouts: bool = False,
    ) -> None:
        super().__init__(fn, noinline=noinline)
        self.arg_names = list(self.signature.parameters)
        self.do_not_specialize = self._known(do_not_specialize)
        self.do_not_specialize_on_alignment = self._known(do_not_specialize_on_alignment)
        self.default_options: dict[str, Any] = {} if debug is None else {"debug": debug}
        if choose_layouts:
            self.default_options["choose_layouts"] = True
        self._compiled: dict[Hashable, _Entry] = {}

    def _known(self, entries: Iterable[str | int]) -> frozenset[str | int]:
        entries = frozenset([entries] if isinstance(entries, str) else entries)
        for entry in entries - {*self.arg_names, *range(len(self.arg_names))}:
            cause = f"do_not_specialize names {entry!r}, which is not a parameter of {self.name}"
            raise CompilationError(cause, f"its parameters are {', '.join(self.arg_names)}", self.definition)
        return entries

    @property
    def definition(self) -> Location:
        """The line of the `def`."""
        code = self.fn.__code__
        lines = (Location(code.co_filename, code.co_firstlineno + skip, 0, self.name) for skip in range(200))
        first = Location(code.co_filename, code.co_firstlineno, 0, self.name)
        return next((line for line in lines if line.source.lstrip().startswith("def ")), first)

    @cached_property
    def rules(self) -> dict[str, Rule]:
        from gluon.compiler.specialize import make_rules

        for parameter in self.signature.parameters.values():
            if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
                cause = f"a kernel that is launched cannot have the parameter {parameter}"
                raise CompilationError(cause, "take a tuple instead", self.definition)
        return make_rules(self, self.do_not_specialize, self.do_not_specialize_on_alignment)

    @cached_property
    def defaults(self) -> dict[str, Any]:
        parameters = self.signature.parameters.values()
        return {p.name: p.default for p in parameters if p.default is not inspect.Parameter.empty}

    @cached_property
    def _dispatcher(self) -> Dispatcher:
        return Dispatcher(self.name, self._launch, settings.changes)

    def __getitem__(self, grid: Any) -> Callable[..., CompiledKernel]:
        """The launch on `grid`: a tuple of up to three extents, or a function from the arguments by name to one."""
        return MethodType(self._dispatcher.entry, () if grid is None else grid)  # quicker than a `partial`

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if active.get() is None:
            raise LaunchError(f"a launch needs a grid: write {self.name}[grid](...)")
        return super().__call__(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return _find_function, (self.fn.__module__, self.fn.__qualname__)

    def warmup(self, *args: Any, grid: Any = None, **kwargs: Any) -> CompiledKernel:
        """Compiles as a launch with `args` and `kwargs` would, and runs nothing. `grid` is ignored.

        An array library's dtype may stand for an aligned array.
        """
        return self.compiled_for(self.request(args, kwargs, mock=True))

    def run(self, *args: Any, grid: Any, warmup: bool = False, **kwargs: Any) -> CompiledKernel:
        return self.warmup(*args, **kwargs) if warmup else self[grid](*args, **kwargs)

    def _launch(self, grid: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> CompiledKernel:
        request = self.request(args, kwargs)
        kernel, is_current = self._entry(request)
        kernel.run_bound(request.device, grid, request.call, request.arguments.operands, self._dispatcher, is_current)
        return kernel

    def request(self, args: tuple[Any, ...], kwargs: dict[str, Any], mock: bool = False) -> Request:
        from gluon.compiler.specialize import Arguments, spec_key

        rules = self.rules
        call = bind(self.name, self.arg_names, self.defaults, args, kwargs)
        arguments = Arguments(self.name, rules, call, mock)
        device = choose_device(arguments.arrays)
        backend = find_backend(device.target)
        kwargs = self.launch_keywords(kwargs)
        for name in kwargs.keys() - rules.keys() - backend.option_names - {"stream"}:
            raise LaunchError(
                f"{self.name} got the unknown keyword '{name}'. Its parameters are {', '.join(rules)}, "
                f"and the options on {device.target} are {', '.join(sorted(backend.option_names))}"
            )
        given = {**kwargs, **call.values}
        named = (backend.option_names & given.keys()) - (INSTRUMENTS & rules.keys())
        options = with_defaults(self.default_options | {name: unwrap(given[name]) for name in sorted(named)})
        specs = arguments.specs(backend.target.specializes_on_range)
        key = device.target, spec_key(tuple(specs.values())), freeze(options), settings.changes()
        return Request(call, arguments, device, specs, options, key)

    def launch_keywords(self, keywords: dict[str, Any]) -> dict[str, Any]:
        """The keywords from which a launch takes its options. A subclass may add some, and remove its own."""
        return keywords

    def adopt(self, kernel: CompiledKernel, device: Device) -> CompiledKernel:
        """What launches use and return for a kernel that has just been compiled. A subclass may give its own kind."""
        return kernel

    def compiled_for(self, request: Request) -> CompiledKernel:
        return self._entry(request).kernel

    def _is_compiled(self, request: Request) -> bool:
        entry = self._compiled.get(request.key)
        return entry is not None and (entry.is_current is None or entry.is_current())

    def start(self, request: Request) -> Job:
        return self.job(request.specs, request.device.target, request.options)

    def job(self, specs: dict[str, Spec], target: str, given: dict[str, Any], constants: Sequence[str] = ()) -> Job:
        """Runs the front end. `constants` are parameters that count as constexprs without being annotated so."""
        from gluon import frontend
        from gluon.compiler.build import Job
        from gluon.compiler.specialize import make_signature

        with located(self.definition):
            backend = find_backend(target)
            options = backend.options(**with_defaults(given))
            generated = frontend.generate(self, specs, backend.target, options)
            signature = make_signature(self, specs, {*self.constexpr_params, *constants})
            job = Job(generated.module, backend, options, signature)
        job.is_current = generated.is_current
        if not options.profile:
            profiled = given | {"profile": True, "sanitize": options.sanitize}
            job.with_timeline = partial(self.job, specs, target, profiled, constants)
        return job

    def finish(self, request: Request, job: Job) -> None:
        kernel = self.adopt(job.finish(), request.device)
        kernel.is_current = job.is_current
        self._compiled[request.key] = _Entry(kernel, job.is_current)

    def _entry(self, request: Request) -> _Entry:
        from gluon.compiler.build import compiling, trimmed

        if not self._is_compiled(request):
            try:
                with compiling():
                    if not self._is_compiled(request):
                        self.finish(request, self.start(request))
            except CompilationError as error:
                raise trimmed(error)  # noqa: B904
        return self._compiled[request.key]


def _find_function(module: str, qualified_name: str) -> JITFunction:
    found: Any = importlib.import_module(module)
    for name in qualified_name.split("."):
        found = getattr(found, name)
    while not isinstance(found, JITFunction):  # under `autotune` or `heuristics`
        found = found.fn
    return found


@overload
def jit(fn: Callable[..., Any], **options: Any) -> JITFunction: ...
@overload
def jit(fn: None = None, **options: Any) -> Callable[[Callable[..., Any]], JITFunction]: ...
def jit(  # type: ignore[misc]
    fn: Callable[..., Any] | None = None,
    *,
    version: Any = None,
    repr: Callable[..., str] | None = None,
    launch_metadata: Callable[..., Any] | None = None,
    do_not_specialize: Iterable[str | int] | None = None,
    do_not_specialize_on_alignment: Iterable[str | int] | None = None,
    debug: bool | None = None,
    noinline: bool | None = None,
    choose_layouts: bool = False,
    schedule: bool = False,
    num_warps: int | None = None,
    num_stages: int | None = None,
) -> Any:
    """Makes a kernel, or a function that kernels call. Use it as `@gluon.jit` or `@gluon.jit(...)`.

    Args:
        fn: The Python function. Its source is compiled, and Python never runs it.
        version, repr, launch_metadata: These serve Triton's profiler, and have no effect.
        do_not_specialize: Parameters, by name or position, whose being 1 or a multiple of 16 causes no new compilation.
        do_not_specialize_on_alignment: The same, but only for being a multiple of 16.
        debug: The default of the launch option `debug`, which compiles assertions in.
        noinline: Whether calls of the function stay calls. It must then work on scalars alone.
        choose_layouts: Whether the compiler gives a layout to each tile that has none. The kernel may then use
            `gl.dot`.
        schedule: Whether the compiler pipelines the loops of a kernel with layouts, as it does under `choose_layouts`.
        num_warps, num_stages: The defaults of these launch options.

    Example:
        >>> @gluon.jit
        ... def double(x, n, BLOCK: gl.constexpr):
        ...     i = gl.program_id(0) * BLOCK + gl.arange(0, BLOCK, gl.blocked_layout_for([BLOCK], gl.int32))
        ...     gl.store(x + i, 2 * gl.load(x + i, mask=i < n), mask=i < n)
        >>> x = np.arange(3, dtype="int32")
        >>> compiled = double[(1,)](x, 3, BLOCK=128)
        >>> x.tolist()
        [0, 2, 4]
    """

    def decorate(function: Callable[..., Any]) -> JITFunction:
        unspecialized, unaligned = do_not_specialize or (), do_not_specialize_on_alignment or ()
        kernel = JITFunction(function, unspecialized, unaligned, debug, bool(noinline), choose_layouts)
        defaults = {"schedule": schedule or None, "num_warps": num_warps, "num_stages": num_stages}
        kernel.default_options |= {name: value for name, value in defaults.items() if value is not None}
        return kernel

    return decorate if fn is None else decorate(fn)
