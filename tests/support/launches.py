"""Shows which family of kernels ran an attention call, and what it compiled."""

from contextlib import contextmanager
from unittest import mock

from gluon.kernels.flash import calls, families
from gluon_runtime.dispatch import forget_all


def forget_plans():
    forget_all()
    calls._plan.cache_clear()
    families.launcher.cache_clear()


@contextmanager
def fresh_plans():
    """A plan keeps its kernel and its grid, so none may cross into or out of a test that changes those."""
    forget_plans()
    try:
        yield
    finally:
        forget_plans()


@contextmanager
def recorded():
    """Gives a list of each call's family and main kernel."""
    found = []

    def launcher(*key):
        launch = families.launcher(*key)
        return lambda *arrays: found.append((launch.__module__.rpartition(".")[2], launch(*arrays)))

    with mock.patch.object(calls, "launcher", launcher), fresh_plans():
        yield found
