"""One compilation, from a module to a compiled kernel, through the disk cache."""

from __future__ import annotations

import gc
import os
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from gluon import settings
from gluon.compiler import cache as disk
from gluon.compiler import stages
from gluon.compiler.backends import find_backend
from gluon.compiler.kernel import CompiledKernel, Stages
from gluon.core.errors import CompilationError, CompilationWarning, located
from gluon.ir.backend import Backend, Compiled, Options
from gluon.ir.nodes import Module
from gluon.ir.text import print_module
from gluon.language.constants import translated
from gluon_runtime.kernel import Parameter
from gluon_runtime.locks import Lock

_lock = Lock()  # threads gain nothing by compiling at once, and would compile one kernel twice
_lock.delay_forks(5)  # a compilation imports modules and runs LLVM, and a child would inherit both half done
_pauser: int | None = None  # the thread that has paused the garbage collector


def _resume_collecting() -> None:
    global _pauser
    _pauser = None
    gc.enable()


def _resume_in_child() -> None:
    if _pauser not in (None, threading.get_ident()):
        _resume_collecting()


os.register_at_fork(after_in_child=_resume_in_child)


@contextmanager
def compiling() -> Iterator[None]:
    """Also pauses the garbage collector: with torch loaded, one full collection takes longer than a compilation."""
    global _pauser
    with _lock:
        if collects := gc.isenabled():
            _pauser = threading.get_ident()
            gc.disable()
        try:
            yield
        finally:
            if collects:
                _resume_collecting()


def trimmed(error: CompilationError) -> CompilationError:
    """The error without the compiler's own frames, which would bury the message. `verify` keeps them."""
    return translated(error if settings.current().verify else error.with_traceback(None))


class Job:
    """A module that is ready for the passes."""

    def __init__(
        self, module: Module, backend: Backend, options: Options, signature: tuple[Parameter, ...] | None = None
    ) -> None:
        self.module, self.backend, self.options, self.signature = module, backend, options, signature
        self.is_current: Callable[[], bool] | None = None
        self.with_timeline: Callable[[], Job] | None = None  # runs the front end again, which then keeps the scopes
        self.settings = settings.current()
        self.source = print_module(module, locations=True)
        self.key = disk.make_key(
            self.source, _annotations(module), repr(options), backend.target.name, backend.fingerprint(options)
        )
        self._folder = None if self.settings.observed else self.settings.cache_dir
        self.compiled = disk.read(self._folder, self.key) if self._folder else None

    def accept(self, compiled: Compiled) -> None:
        self.compiled = compiled
        if self._folder:
            disk.write(self._folder, self.key, compiled)

    def finish(self) -> CompiledKernel:
        """Compiles, unless the cache or another process has supplied the result."""
        if self.compiled is None:
            self.accept(self._compile())
        assert self.compiled is not None
        at = self.module.entry.location
        for text in self.compiled.warnings:
            warnings.warn_explicit(text, CompilationWarning, at.file, at.line)
        trace = partial(_trace, self.source, self.backend.target.name, self.options)
        texts = Stages(self.source, self.compiled.asm, trace)
        front_end = self.with_timeline, self.is_current
        timed = _WithTimeline(self.source, self.backend.target.name, self.options, self.signature, *front_end)
        return CompiledKernel(self.compiled, self.signature, texts, self.options, self.key, timed)

    def _compile(self) -> Compiled:
        observer = None
        if self.settings.observed:
            from gluon.compiler.observe import Observer

            observer = Observer(self.settings, self.module.entry.name, self.source, repr(self.options))
        with located(self.module.entry.location):
            return stages.compile_module(self.module, self.backend, self.options, observer=observer)


@dataclass
class _WithTimeline:
    """Compiles a kernel once more, for the profiler: from its function if it can, since its TTGIR has no scopes."""

    source: str
    target: str
    options: Options
    signature: tuple[Parameter, ...] | None
    start: Callable[[], Job] | None = None
    is_current: Callable[[], bool] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return _WithTimeline, (self.source, self.target, self.options, self.signature)

    def __call__(self) -> CompiledKernel:
        with compiling():
            if self.start and (self.is_current is None or self.is_current()):
                return self.start().finish()
            options = replace(self.options, profile=True)
            return Job(stages.parse_module(self.source), find_backend(self.target), options, self.signature).finish()


def _annotations(module: Module) -> str:
    """What the debug table and the report quote, and TTGIR does not print: source lines and variables' names."""
    lines, names = dict[Any, Any](), [arg.name for arg in module.entry.body.args]
    for location in {op.location: None for op in module.walk()}:
        lines |= {(link.file, link.line, link.function): link for link in location.chain()}
    names += [result.name for op in module.walk() for result in op.results]
    return "\n".join([*(f"{link.function} {link.source}" for link in lines.values()), *names])


def _trace(source: str, target: str, options: Options) -> dict[str, str]:
    with compiling():
        return stages.trace_passes(stages.parse_module(source), find_backend(target), options)
