"""Writes docs/api.md from the signatures and docstrings of the public names."""

import enum
import importlib
import inspect
import pkgutil
import re
import textwrap
from functools import cached_property
from pathlib import Path

import gluon.language
import gluon.layouts

PAGE = Path(__file__).with_name("api.md")
PREFACE = """\
# API reference

Every public name, with its signature and docstring. `python docs/make_api.py` writes this page. A name that several
modules have is described in the first.
"""
HOST_MODULES = (
    *("gluon.nvidia.hopper", "gluon.nvidia.blackwell", "gluon.amd.gfx1250", "gluon.pipeline", "gluon.layouts"),
    *("gluon.testing", "gluon.settings", "gluon.compat", "gluon_runtime", "gluon_runtime.emulator"),
)
# Their members without a docstring serve the compiler and the runtime.
PLUMBED = (gluon.JITFunction, gluon.Device, gluon.layouts.Layout)


def public_modules():
    vendors = pkgutil.walk_packages(gluon.language.__path__, "gluon.language.")
    names = [found.name for found in vendors if found.name.count(".") > 2]
    names.sort(key=lambda name: (".nvidia." not in name, ".blackwell" in name))  # a name stands where it came in
    modules = map(importlib.import_module, ["gluon", "gluon.language", *names, *HOST_MODULES])
    return [module for module in modules if hasattr(module, "__all__")]


def public_names(module):
    members = {name: getattr(module, name) for name in sorted(module.__all__, key=str.lower)}
    return {name: value for name, value in members.items() if not inspect.ismodule(value)}


def signature(value):
    """The parameters without their annotations."""
    if isinstance(value, type) and issubclass(value, Exception | enum.Enum):
        return ""
    try:
        parameters = inspect.signature(value).parameters.values()
    except (TypeError, ValueError):
        return ""
    shown = [p.replace(annotation=p.empty) for p in parameters if p.name != "self" and not p.name.startswith("_")]
    return re.sub(r"=<[^>]*>", "=...", str(inspect.Signature(shown)))


def summary(value):
    text = inspect.cleandoc(value.__doc__ or "")
    return "" if text.startswith(f"{getattr(value, '__name__', '?')}(") else " ".join(text.split())  # a dataclass's


def entry(name, value, indent=""):
    value = getattr(value, "__func__", value)
    value = value.fn if isinstance(value, gluon.JITFunction) else value
    return f"{indent}- `{name}{signature(value)}`" + (f": {text}" if (text := summary(value)) else "")


def member_entries(cls, module):
    """Members without a docstring, and the module's functions that are methods too, are only named."""
    kinds = (property, cached_property, staticmethod, classmethod, gluon.JITFunction)
    named = []
    for name, member in sorted(vars(cls).items()):
        if not name.startswith("_") and (inspect.isfunction(member) or isinstance(member, kinds)):
            if member.__doc__ and member is not vars(module).get(name):
                yield entry(f".{name}", member, "  ")
            else:
                named.append(f"`.{name}`")
    if named and not issubclass(cls, PLUMBED):
        yield f"  - Also {', '.join(named)}."


def listing(names):
    return textwrap.fill(", ".join(f"`{name}`" for name in names) + ".", 120, break_on_hyphens=False)


def section(module, homes):
    """`homes` has the module in which each object has been described, and gains this one's."""
    entries, brief, repeated = [], [], {}
    for name, value in public_names(module).items():
        if (home := homes.setdefault((name, id(value)), module.__name__)) != module.__name__:
            repeated.setdefault(home, []).append(name)
        elif not callable(value) or module.__name__.endswith("libdevice"):
            brief.append(name)
        else:
            entries.append(entry(name, value))
            if isinstance(value, type):
                entries += member_entries(value, module)
    parts = [f"## {module.__name__}", textwrap.fill(summary(module), 120), "\n".join(entries), brief and listing(brief)]
    parts += [f"From `{home}`:\n{listing(names)}" for home, names in repeated.items()]
    return "\n\n".join(filter(None, parts))


def page():
    homes, modules = {}, public_modules()
    contents = "\n".join(f"- [{each.__name__}](#{each.__name__.replace('.', '')})" for each in modules)
    return PREFACE + "\n" + "\n\n".join([contents, *(section(module, homes) for module in modules)]) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
