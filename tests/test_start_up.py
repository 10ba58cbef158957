"""A first compilation loads only the lowerings that its kernel needs, and the others change nothing for it."""

import subprocess
import sys

SCRIPT = """
import importlib, pkgutil, sys
import gluon, gluon.language as gl

@gluon.jit
def copy(x, out, n):
    i = gl.arange(0, 512, gl.BlockedLayout([4], [32], [4], [0]))
    gl.store(out + i, gl.load(x + i, i < n), i < n)

gluon.compile(copy, ["*fp32", "*fp32", "i32"], target="sm_90")
print(*sys.modules)

import gluon.amd.lower
from gluon.amd.lower.emitter import amd_lowers
from gluon.nvidia.lower.emitter import nvidia_lowers

early = {table: dict(table._own) for table in (amd_lowers, nvidia_lowers)}
for package in "codegen", "nvidia", "amd":
    for module in pkgutil.iter_modules(importlib.import_module(f"gluon.{package}.lower").__path__):
        importlib.import_module(f"gluon.{package}.lower.{module.name}")
print(*(kind.name for table in early for kind in table._own.keys() - early[table] if kind in table._parent._own))
"""


def test_rare_lowerings_are_not_loaded_and_override_nothing(tmp_path):
    (tmp_path / "first.py").write_text(SCRIPT)
    command = [sys.executable, tmp_path / "first.py"]
    loaded, late_overrides = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    assert "gluon.nvidia.lower.emitter" in loaded.split() and not late_overrides
    assert not {"gluon.nvidia.lower.tma", "gluon.nvidia.lower.tcgen05", "gluon.amd"} & set(loaded.split())
