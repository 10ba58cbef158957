"""The settings of the compiler, from the environment or from `with gluon.settings.using(...)`."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from gluon_runtime import probes
from gluon_runtime.environment import is_on

__all__ = ["Settings", "current", "using"]

Hook = Callable[[str, Any], Any]


@dataclasses.dataclass(frozen=True)
class Settings:
    """Dumps, overrides, verification and hooks make every compilation run in full, without the disk cache.

    Args:
        cache_dir: The folder of the disk cache, or None for no cache.
        dump_dir: A folder under which every stage is written.
        override_dir: A folder in which a file, named as in a dump, replaces that stage.
        verify: Whether to run the verifier after each pass.
        hooks: Functions that get each stage's name and its module or text, and may return a replacement.
        strict_constexprs: Whether a constexpr parameter refuses a run-time value, and a kernel a plain function.
        sanitize: The default of the launch option `sanitize`, which compiles checks into kernels.
        native_launcher: Whether repeated launches on NVIDIA GPUs go through machine code instead of Python.
    """

    cache_dir: Path | None = None  # GLUON_CACHE_DIR; None turns the disk cache off
    dump_dir: Path | None = None  # GLUON_DUMP_DIR: every stage is written under it
    override_dir: Path | None = None  # GLUON_OVERRIDE_DIR: a file under it, named as in a dump, replaces that stage
    verify: bool = False  # GLUON_VERIFY: run the verifier after each pass
    hooks: tuple[Hook, ...] = ()  # each gets a stage's name and its module or text, and may return a replacement
    strict_constexprs: bool = True  # GLUON_STRICT_CONSTEXPRS: a constexpr parameter refuses a run-time value
    sanitize: bool = False  # GLUON_SANITIZE: the default of the option `sanitize`
    native_launcher: bool = True  # GLUON_NATIVE_LAUNCHER: repeated launches go through machine code

    @property
    def observed(self) -> bool:
        return bool(self.dump_dir or self.override_dir or self.verify or self.hooks)


_changes: ContextVar[tuple[tuple[str, Any], ...]] = ContextVar("gluon_settings", default=())
changes = _changes.get  # what `using` has set; launches read this to notice it


def _folder(value: str | os.PathLike[str] | None) -> Path | None:
    return Path(os.path.abspath(os.path.expanduser(value))) if value else None


def sanitizes() -> bool:
    """The field `sanitize` alone, which is quicker to find."""
    return bool(dict(changes()).get("sanitize", probes.sanitizes()))


def launches_natively() -> bool:
    """Likewise for `native_launcher`."""
    return bool(dict(changes()).get("native_launcher", is_on("GLUON_NATIVE_LAUNCHER", default=True)))


def current() -> Settings:
    """The settings in force in this thread or task."""
    default_cache = os.path.join(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "gluon")
    found: dict[str, Any] = {
        "cache_dir": _folder(os.environ.get("GLUON_CACHE_DIR") or default_cache),
        "dump_dir": _folder(os.environ.get("GLUON_DUMP_DIR")),
        "override_dir": _folder(os.environ.get("GLUON_OVERRIDE_DIR")),
        "verify": is_on("GLUON_VERIFY"),
        "strict_constexprs": is_on("GLUON_STRICT_CONSTEXPRS", default=True),
        "sanitize": sanitizes(),
        "native_launcher": launches_natively(),
    }
    return Settings(**found | dict(changes()))


@contextmanager
def using(**given: Any) -> Iterator[Settings]:
    """Changes the fields of `Settings` that are `given`, inside a `with` block and for this thread or task alone.

    Example:
        >>> with gluon.settings.using(verify=True) as settings:
        ...     pass
        >>> settings.verify
        True
    """
    known = [field.name for field in dataclasses.fields(Settings)]
    if unknown := [name for name in given if name not in known]:
        raise TypeError(f"{unknown[0]!r} is not a setting; the settings are {', '.join(known)}")
    given = {name: _folder(value) if name.endswith("_dir") else value for name, value in given.items()}
    if "hooks" in given:
        given["hooks"] = tuple(given["hooks"])
    token = _changes.set(tuple((dict(changes()) | given).items()))
    try:
        yield current()
    finally:
        _changes.reset(token)
