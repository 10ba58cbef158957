"""Supplies the runtime with the machine code of its native launcher, from the disk cache if it can."""

from __future__ import annotations

from pathlib import Path
from types import ModuleType

from gluon import settings
from gluon.compiler import cache
from gluon.core.errors import CompilationError
from gluon_runtime.native import Code


def _definitions(module: ModuleType) -> str:
    """The constants and structures that the module imports. Some differ between versions of Python."""
    found = {name: getattr(value, "_fields", value) for name, value in vars(module).items() if name[0].isupper()}
    return repr({name: value for name, value in found.items() if isinstance(value, int | tuple)})


def machine_code(module: ModuleType) -> Code | None:
    """None if the module's source or LLVM is not to be had."""
    folder = settings.current().cache_dir
    folder = folder and folder / "launcher"
    try:
        source = Path(module.__file__ or "").read_text()
        key = cache.make_key(source, _definitions(module))
        if folder and (found := cache.read(folder, key, Code)):
            return found
        from gluon.codegen import host
        from gluon.compiler.build import compiling

        with compiling():
            code = host.compile_module(source, vars(module))
    except (OSError, UnicodeError, ImportError, CompilationError):
        return None
    if folder and code:
        cache.write(folder, key, code)
    return code
