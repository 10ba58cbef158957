"""Launches the port of each kernel without layouts in its place."""

from contextlib import contextmanager
from functools import partial
from unittest import mock

import gluon
from gluon.tools import port

START = gluon.JITFunction.job


@contextmanager
def porting():
    """Gives a list. For each kernel that is compiled inside, it gets two functions: they start it, and its port."""
    pairs = []

    def start(kernel, specs, target, options, constants=()):
        original = partial(START, kernel, specs, target, options, constants)
        if not options.get("choose_layouts"):
            return original()
        new = port.write(port.Decorated(kernel), specs, target, options).kernel
        pairs.append(
            (original, partial(START, new, specs, target, new.default_options | options | {"choose_layouts": False}))
        )
        return pairs[-1][1]()

    # A new hook makes these settings unlike any others, so a kernel that has been launched before is compiled again.
    with mock.patch.object(gluon.JITFunction, "job", start), gluon.settings.using(hooks=[lambda *stage: None]):
        yield pairs
