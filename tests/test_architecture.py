"""The order of the rooms, as docs/architecture.md gives it. Imports inside functions count too."""

import ast
from functools import cache
from pathlib import Path

ROOT = Path(__file__).parent.parent
TOP = "gluon"
LEVELS = [
    {"gluon_runtime"},
    {"gluon.core"},
    {"gluon.layouts"},
    {"gluon.ir"},
    {"gluon.passes"},
    {"gluon.codegen"},
    {"gluon.nvidia", "gluon.amd"},
    {"gluon.language"},
    {"gluon.frontend"},
    {TOP},
]
LEVEL_OF = {room: level for level, rooms in enumerate(LEVELS) for room in rooms}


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
    return max((room for room in LEVEL_OF if is_inside(name, room)), key=len, default=None)


def offences(is_wrong):
    return [f"{place} imports {name}" for module, name, place in imports() if is_wrong(module, name)]


def test_every_room_exists_and_imports_are_absolute():
    assert {room_of(module) for module, _, _ in imports()} == set(LEVEL_OF)
    assert not offences(lambda module, name: name.startswith("."))


def test_rooms_import_only_from_those_above():
    def is_wrong(module, name):
        here, there = room_of(module), room_of(name)
        return there not in (None, here) and LEVEL_OF[there] >= LEVEL_OF[here]

    assert not offences(is_wrong)


def test_the_product_never_imports_triton():
    assert not offences(lambda module, name: is_inside(name, "triton"))


def test_the_runtime_does_without_llvm():
    assert not offences(lambda module, name: is_inside(module, "gluon_runtime") and is_inside(name, "llvmlite"))
