"""compat is a client of the other packages, like any plug-in."""

import ast
import importlib
import os
import subprocess
import sys
from pathlib import Path

import gluon

SOURCES = {path: ast.parse(path.read_bytes()) for path in (Path(gluon.__file__).parent / "compat").rglob("*.py")}
PUBLIC = ("gluon", "gluon.compiler", "gluon.language", "gluon.language.nvidia.hopper", "gluon.layouts", "gluon.testing")
PUBLIC += ("gluon_runtime",)
# What the other packages offer beyond their public names.
HOOKS = {
    "gluon.compiler": {"tuning"},
    "gluon.compiler.configs": {"prune"},
    "gluon.ir": {"ops"},
    "gluon.language": {"context", "random"},
    "gluon.language.blocks": {
        "make_tensor_descriptor",
        "tensor_descriptor",
        "store",
        "load",
        "store_tensor_descriptor",
        "advance",
        "Block",
        "load_tensor_descriptor",
        "make_block_ptr",
    },
    "gluon.language.microscaling": {"dot_scaled"},
    "gluon.language.constants": {"translators", "unwrap"},
    "gluon.language.context": {"active", "emit"},
    "gluon.testing.timing": {"do_bench", "summarize"},
    "gluon_runtime": {"emulator"},
    "gluon_runtime.arrays": {"add_array_type", "add_torch_host_device"},
    "gluon_runtime.emulated": {"intercept_launches"},
}


def nodes(kind):
    return [(path.name, node) for path, tree in SOURCES.items() for node in ast.walk(tree) if isinstance(node, kind)]


def is_other_room(module):
    return module.startswith("gluon") and not module.startswith("gluon.compat")


def test_it_imports_only_public_names_and_hooks():
    offered = {module: {*importlib.import_module(module).__all__} for module in PUBLIC}
    used = [(node.module, each.name) for _, node in nodes(ast.ImportFrom) for each in node.names]
    used += [(each.name, None) for _, node in nodes(ast.Import) for each in node.names if each.name not in PUBLIC]
    allowed = {(module, name) for table in (offered, HOOKS) for module, names in table.items() for name in names}
    assert [(module, name) for module, name in used if is_other_room(module) and (module, name) not in allowed] == []


def test_it_reads_no_private_name_of_another_package():
    packages = ("gluon", "gl", "context", "tuning", "emulator", "ops", "random")
    names = [ast.unparse(node) for _, node in nodes(ast.Attribute) if node.attr[0] == "_" != node.attr[-1]]
    assert [name for name in names if name.partition(".")[0] in packages or name.startswith("super()")] == []


def test_it_inspects_no_frame_and_changes_no_class():
    def is_wrong(node):
        is_frame = node.attr in ("_getframe", "currentframe", "f_back", "f_globals", "f_locals")
        return is_frame or ast.unparse(node) == "inspect.stack" or node.attr == "__class__"

    assert [f"{file}:{node.lineno}" for file, node in nodes(ast.Attribute) if is_wrong(node)] == []


UNCHANGED = """
import importlib, pkgutil, sys, types
import gluon.compat, gluon.language, gluon.compiler.tuning

def state():
    modules = [module for name, module in sys.modules.items() if name.startswith("gluon") and ".compat" not in name]
    owners = modules + [each for module in modules for each in vars(module).values() if isinstance(each, type)]
    return {(owner, name): value for owner in owners for name, value in vars(owner).items()}

names = [each.name for each in pkgutil.walk_packages(gluon.language.__path__, "gluon.language.")]
names = [name for name in names if importlib.import_module(name) and "._" not in name]
for name in gluon.__all__:
    getattr(gluon, name)
assert "triton" not in sys.modules and not any("compat" in type(finder).__module__ for finder in sys.meta_path)
before, sys.modules["triton"] = state(), None
gluon.compat.install()
from gluon.compat.names import STAND_INS
for name in [*(f"triton.experimental.{name}" for name in (*names, "gluon.language._core")), *STAND_INS]:
    if name not in ("triton._internal_testing", "triton.tools.mxfp"):  # they import torch
        importlib.import_module(name)
changed = [key for key, value in state().items() if before.get(key, value) is not value]
owners = {owner for owner, _ in before}
added = {key: value for key, value in state().items() if key not in before and key[0] in owners}
homes = {key: getattr(value, "__module__", None) or type(value).__module__ for key, value in added.items()}
assert not changed and not [key for key, home in homes.items() if "compat" in home], (changed, homes)
"""


def test_it_sets_no_attribute_of_another_package():
    done = subprocess.run(
        [sys.executable, "-c", UNCHANGED], env=os.environ, capture_output=True, text=True, timeout=200
    )
    assert done.returncode == 0, done.stderr
