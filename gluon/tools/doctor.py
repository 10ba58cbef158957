"""What `gluon doctor` finds: devices, drivers and libraries, and what to install."""

from __future__ import annotations

import importlib
import importlib.metadata
import os
import platform
import tempfile
from collections.abc import Callable, Iterator
from typing import NamedTuple

import gluon
from gluon import settings
from gluon.nvidia import toolkit
from gluon_runtime import LaunchError, cuda
from gluon_runtime.devices import gpus


class Finding(NamedTuple):
    subject: str
    state: str  # "ok", "absent" for what is optional, "warning", or "broken"
    detail: str


def _llvm() -> str:
    import llvmlite
    import llvmlite.binding as llvm

    return f"LLVM {'.'.join(map(str, llvm.llvm_version_info))}, from llvmlite {llvmlite.__version__}"


def _found(path: str | None) -> str:
    if path is None:
        raise FileNotFoundError("not found")
    return path


def _version_of(distribution: str) -> Callable[[], str]:
    return lambda: importlib.metadata.version(distribution)


# The subject, how to look, whether compiling or emulating needs it, and what to do without it.
_LIBRARIES: list[tuple[str, Callable[[], str], bool, str]] = [
    ("LLVM", _llvm, True, "pip install llvmlite"),
    ("NumPy", _version_of("numpy"), True, "pip install numpy"),
    ("ml_dtypes", _version_of("ml_dtypes"), True, "pip install ml_dtypes"),
    ("libdevice", lambda: _found(toolkit.libdevice()), False, "for NVIDIA's math library, pip install nvidia-nvvm"),
    ("hip-python", _version_of("rocm-bindings-hip"), False, "to launch on AMD GPUs, pip install rocm-bindings-hip"),
    ("torch", _version_of("torch"), False, "optional"),
]


def _libraries() -> Iterator[Finding]:
    for subject, look, needed, mend in _LIBRARIES:
        try:
            yield Finding(subject, "ok", look())
        except Exception as error:  # each library fails in a way of its own
            yield Finding(subject, "broken", f"{mend} ({error})") if needed else Finding(subject, "absent", mend)


def _ptxas() -> Finding:
    try:
        path = toolkit.ptxas()
    except gluon.CompilationError as error:
        return Finding("ptxas", "broken", error.cause)
    if path is None:
        return Finding("ptxas", "broken", f"{toolkit.INSTALL} (not found)")
    version, driver = toolkit.ptxas_version(path), cuda.newest_cuda() // 1000
    found = f"{toolkit.spelled(version)}, {path}"
    if 0 < driver < version[0]:
        other = ', or pip install "gluon-dsl[cu12]"' * (driver == 12)
        return Finding(
            "ptxas", "broken", f"{found}. A CUDA {driver} driver cannot load its code: update the driver{other}"
        )
    doubt = toolkit.doubt(path)
    return Finding("ptxas", "warning", doubt) if doubt else Finding("ptxas", "ok", found)


def _devices() -> Iterator[Finding]:
    from gluon_runtime.emulated import TARGETS

    for kind, subject in (("cuda", "CUDA driver"), ("hip", "ROCm driver")):
        try:
            found = gpus(kind)
            yield Finding(subject, "ok", importlib.import_module(f"gluon_runtime.{kind}").driver_version())
        except LaunchError as error:
            yield Finding(subject, "absent", str(error))
            continue
        for gpu in found:
            yield Finding(gpu.name, "ok", f"{gpu.model}, {gpu.target}, {gpu.multiprocessors} multiprocessors")
    yield Finding("Emulator", "ok", ", ".join(TARGETS))
    try:
        yield Finding("Default device", "ok", gluon.device_of().name)
    except LaunchError as error:
        yield Finding("Default device", "broken", str(error))


def _launcher() -> Finding:
    importlib.import_module("gluon.compiler.function")  # which supplies its code
    from gluon_runtime.native import shortcuts

    if not settings.launches_natively():
        return Finding("Native launcher", "absent", "turned off")
    if not shortcuts.load():
        return Finding("Native launcher", "absent", "it needs CPython on x86-64 Linux, LLVM and executable memory")
    return Finding("Native launcher", "ok", "for repeated launches on NVIDIA GPUs")


def _cache() -> Finding:
    folder = settings.current().cache_dir
    if folder is None:
        return Finding("Cache", "absent", "turned off")
    try:
        with tempfile.TemporaryFile(dir=next(path for path in (folder, *folder.parents) if os.path.exists(path))):
            return Finding("Cache", "ok", str(folder))
    except OSError as error:
        return Finding("Cache", "absent", f"{folder} cannot be written ({error.strerror}); set GLUON_CACHE_DIR")


def examine() -> list[Finding]:
    own = Finding("Gluon", "ok", f"{gluon.__version__} on Python {platform.python_version()}")
    return [own, *_libraries(), _ptxas(), *_devices(), _launcher(), _cache()]


def show(findings: list[Finding]) -> None:
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    colours = {"ok": "green", "absent": "yellow", "warning": "yellow", "broken": "red"}
    table = Table("", "", Column(overflow="fold"), box=None, show_header=False)
    for subject, state, detail in findings:
        table.add_row(Text(subject, "bold"), Text(state, colours[state]), Text(detail))
    Console().print(table)
