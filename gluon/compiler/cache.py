"""The disk cache: one checksummed file for each compilation, named by everything that shaped it.

The front end always runs, and its output is in the key. So no edit to a callee, an aggregate or a global can be
missed, and yet a hit loads no LLVM. A folder that cannot be read or written only costs the caching.
"""

from __future__ import annotations

import hashlib
import os
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import gluon
from gluon.ir.backend import Compiled
from gluon_runtime import LaunchError, archive, program

_ABANDONED_AFTER = 3600  # seconds
# What these folders do to a kernel shows in the front end's output.
_SKIPPED = {"__pycache__", "compat", "frontend", "kernels", "language", "testing", "tools"}


def _source_files(folder: str) -> Iterator[os.DirEntry[str]]:
    for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
        if entry.is_dir() and entry.name not in _SKIPPED:
            yield from _source_files(entry.path)
        elif entry.name.endswith(".py"):
            yield entry


@cache
def _own_fingerprint() -> str:
    """Changes with any edit to the compiler, which matters in a checkout where the version stands still."""
    stats = [os.stat(program.__file__), *(entry.stat() for entry in _source_files(os.path.dirname(gluon.__file__)))]
    return repr([gluon.__version__, archive.VERSION, *((stat.st_size, stat.st_mtime_ns) for stat in stats)])


def make_key(*parts: str) -> str:
    return hashlib.sha256("\0".join([_own_fingerprint(), *parts]).encode(errors="backslashreplace")).hexdigest()


def _path(folder: Path, key: str) -> Path:
    return folder / key[:2] / f"{key[2:]}.gluon"


def read(folder: Path, key: str, make: Callable[..., Any] = Compiled) -> Any:
    """The entry, which is of the dataclass `make`, unless it is missing or damaged."""
    try:
        content = archive.loads(_path(folder, key).read_bytes(), key)
        return make(**content["compiled"]) if content["key"] == key else None
    except (OSError, LaunchError, LookupError, TypeError):
        return None


def write(folder: Path, key: str, compiled: Any) -> None:
    path = _path(folder, key)
    with suppress(OSError):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # entries hold code that will run
        path.parent.mkdir(exist_ok=True)
        archive.write_atomically(path, archive.dumps({"key": key, "compiled": vars(compiled)}))
        for leftover in path.parent.glob("*.gluon.*.tmp"):  # of a process that was killed while writing
            if time.time() - leftover.stat().st_mtime > _ABANDONED_AFTER:
                leftover.unlink()
