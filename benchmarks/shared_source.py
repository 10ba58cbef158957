"""Loads one file of kernels under either compiler, by replacing the import."""

import atexit
import importlib.util
import re
import shutil
import sys
import tempfile
from pathlib import Path
from types import ModuleType

COMPILERS = ("gluon", "triton")
KERNELS = Path(__file__).with_name("shared_kernels.py")


def for_triton(source: str) -> str:
    source = re.sub(r"^import gluon$", "from triton.experimental import gluon", source, flags=re.MULTILINE)
    return re.sub(r"^(import|from) gluon\.", r"\1 triton.experimental.gluon.", source, flags=re.MULTILINE)


def load(compiler: str, path: Path = KERNELS) -> ModuleType:
    """A new module each time, whose kernels have compiled nothing yet."""
    if compiler == "triton":  # it reads a kernel's source from its file
        folder = tempfile.mkdtemp(prefix="gluon-benchmark-")
        atexit.register(shutil.rmtree, folder, ignore_errors=True)
        source, path = path.read_text(), Path(folder, path.name)
        path.write_text(for_triton(source))
    spec = importlib.util.spec_from_file_location(f"{path.stem}_{compiler}", path)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
