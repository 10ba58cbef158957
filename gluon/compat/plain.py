"""`triton.jit`: kernels in Triton's own language, whose layouts we choose."""

from __future__ import annotations

import ast
import os
from collections.abc import Callable
from functools import partial
from typing import Any

from gluon.compat import REPLACE_TRITON
from gluon.compat.functions import GluonJITFunction

_KEPT = ["do_not_specialize", "do_not_specialize_on_alignment", "debug", "noinline", "launch_metadata"]


class PlainJITFunction(GluonJITFunction):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.default_options["choose_layouts"] = True

    def is_gluon(self) -> bool:
        return False


def jit(fn: Callable[..., Any] | None = None, **options: Any) -> Any:
    return partial(PlainJITFunction, **options) if fn is None else PlainJITFunction(fn, **options)


def replaces_triton() -> bool:
    return os.environ.get(REPLACE_TRITON, "0") not in ("", "0")


def run_in_place_of(theirs: Any, /, *args: Any, grid: Any, warmup: bool = False, **kwargs: Any) -> Any:
    """Launches a kernel of a real Triton, from the same source."""
    source, ours = vars(theirs).get("_in_gluon", (None, None))
    if source != theirs.src:
        ours = PlainJITFunction(theirs.fn, **{name: getattr(theirs, name, None) for name in _KEPT})
        if ast.dump(ours.parse()) != ast.dump(ast.parse(theirs.src)):  # test suites fill in a kernel's text
            ours._unsafe_update_src(theirs.src)
        theirs._in_gluon = theirs.src, ours
    ours.pre_run_hooks = theirs.pre_run_hooks
    return ours.warmup(*args, **kwargs) if warmup else ours[grid](*args, **kwargs)
