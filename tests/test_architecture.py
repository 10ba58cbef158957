"""The order of the packages, as docs/architecture.md gives it. Imports inside functions count too."""

import ast
from functools import cache
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

from gluon.compiler import find_backend
from gluon.passes import passes_of

ROOT = Path(__file__).parent.parent
FACE = "gluon.__init__"  # names the public API, and loads each package when it is first asked for
LEVELS = [
    {"gluon_runtime"},
    {"gluon.core", "gluon.settings"},
    {"gluon.layouts"},
    {"gluon.ir"},
    {"gluon.passes"},
    {"gluon.codegen"},
    {"gluon.nvidia", "gluon.amd"},
    {"gluon.language"},
    {"gluon.frontend"},
    {"gluon.compiler"},
    {"gluon.pipeline"},
    {"gluon.kernels"},
    {"gluon.testing"},
    {"gluon.compat"},
    {"gluon.tools"},
    {"gluon.cli"},
    {"gluon.__main__"},
]
LEVEL_OF = {package: level for level, packages in enumerate(LEVELS) for package in packages}


def imported_names(node):
    if isinstance(node, ast.Import):
        return [alias.name for alias in node.names]
    if isinstance(node, ast.ImportFrom):
        return [f"{'.' * node.level}{node.module}.{alias.name}" for alias in node.names]
    return []


@cache
def imports():
    """The importing module, the imported name and the place of every import in the source."""
    found = []
    for base, package in ((ROOT, "gluon"), (ROOT / "runtime", "gluon_runtime")):
        for path in sorted((base / package).rglob("*.py")):
            module = ".".join(path.relative_to(base).with_suffix("").parts)
            for node in ast.walk(ast.parse(path.read_bytes())):
                found += [(module, name, f"{path.relative_to(ROOT)}:{node.lineno}") for name in imported_names(node)]
    return found


def is_inside(name, *packages):
    return any(f"{name}.".startswith(f"{package}.") for package in packages)


def room_of(name):
    return max((package for package in LEVEL_OF if is_inside(name, package)), key=len, default=None)


def offences(is_wrong):
    return [f"{place} imports {name}" for module, name, place in imports() if is_wrong(module, name)]


def test_every_room_exists_and_imports_are_absolute():
    assert {room_of(module) for module, _, _ in imports() if module != FACE} == set(LEVEL_OF)
    assert not offences(lambda module, name: name.startswith("."))


def test_rooms_import_only_from_those_above():
    def is_wrong(module, name):
        here, there = room_of(module), room_of(name)
        return module != FACE and there not in (None, here) and LEVEL_OF[there] >= LEVEL_OF[here]

    assert not offences(is_wrong)


def test_the_library_of_kernels_uses_the_public_language_alone():
    public = ("gluon.kernels", "gluon.language", "gluon.layouts", "gluon.pipeline", "gluon.settings")
    descriptors = ("gluon.nvidia.hopper", "gluon.nvidia.blackwell", "gluon.amd.gfx1250")

    def is_wrong(module, name):
        is_internal = name.startswith("gluon.") and (not is_inside(name, *public, *descriptors) or "._" in name)
        return is_inside(module, "gluon.kernels") and is_internal

    assert not offences(is_wrong)


def test_the_product_never_imports_triton():
    assert not offences(lambda module, name: is_inside(name, "triton"))


def test_the_runtime_does_without_llvm():
    assert not offences(lambda module, name: is_inside(module, "gluon_runtime") and is_inside(name, "llvmlite"))


@pytest.mark.parametrize("package", ["gluon.core", "gluon.passes", "gluon.nvidia", "gluon.amd", "gluon.compiler"])
def test_no_imports_go_round_in_circles(package):
    modules = {module.removesuffix(".__init__") for module, _, _ in imports() if is_inside(module, package)}
    graph = TopologicalSorter()
    for module, name, _ in imports():
        module, homes = module.removesuffix(".__init__"), [home for home in modules if is_inside(name, home)]
        if module in modules and homes and not is_inside(module, home := max(homes, key=len)):
            graph.add(module, home)
    graph.prepare()
    assert graph.is_active()


def test_the_top_holds_only_public_faces():
    names = {path.stem for path in (ROOT / "gluon").glob("*.py")}
    assert names == {"__init__", "__main__", "cli", "pipeline", "settings"}


def test_both_vendors_have_one_shape():
    shape = {"backend", "binary", "kernel", "lower", "ops", "options", "passes", "plans", "targets", "toolkit"}
    for vendor in ("nvidia", "amd"):
        assert shape <= {path.stem for path in (ROOT / "gluon" / vendor).iterdir()}


def test_the_compiler_runs_programs_in_one_place():
    def is_wrong(module, name):
        in_compiler = LEVEL_OF["gluon.core"] <= LEVEL_OF.get(room_of(module), -1) <= LEVEL_OF["gluon.compiler"]
        return in_compiler and is_inside(name, "subprocess") and module != "gluon.core.processes"

    assert not offences(is_wrong)


@pytest.mark.parametrize("target", ["sm_90", "gfx942"])
def test_the_manual_lists_every_pass(target):
    page = (ROOT / "docs" / "architecture.md").read_text()
    names = [each.name for listed in passes_of(find_backend(target)).values() for each in listed]
    assert [name for name in names if f"`{name}`" not in page] == []
