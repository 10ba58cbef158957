"""Runs a script as `python script.py` would, with `install()` in force there and in the workers that it spawns."""

from __future__ import annotations

import importlib.util
import runpy
import sys
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from gluon.compat import install


class _Inherited:
    """Unpickling this installs. A spawned worker unpickles its preparation data before it imports the script again."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _install_with_heirs, ()


def _install_with_heirs() -> None:
    import multiprocessing.spawn as spawn

    install()
    prepare = spawn.get_preparation_data
    spawn.get_preparation_data = lambda name: {"gluon_compat": _Inherited(), **prepare(name)}


def run_module(name: str, arguments: Sequence[str]) -> None:
    _install_with_heirs()
    sys.argv = [name, *arguments]
    sys.path.insert(0, str(Path.cwd()))
    if not importlib.util.find_spec(name.partition(".")[0]):
        sys.exit(f"gluon: there is no module {name}")
    runpy.run_module(name, run_name="__main__", alter_sys=True)


def run_script(script: Path, arguments: Sequence[str]) -> None:
    _install_with_heirs()
    script = script.absolute()  # kernels' sources must stay readable after a change of folder
    sys.argv = [str(script), *arguments]
    run_file(script, "__main__")


def run_file(script: Path, name: str) -> dict[str, Any]:
    """Gives its globals. If it fails, this exits with a traceback that starts in the file."""
    sys.path.insert(0, str(script.resolve().parent))
    try:
        return runpy.run_path(str(script), run_name=name)
    except Exception as error:
        trace = error.__traceback__
        while trace and trace.tb_frame.f_code.co_filename != str(script):
            trace = trace.tb_next
        traceback.print_exception(type(error), error, trace)
        sys.exit(1)
