"""Here the cases run through our compiler. `test_reruns.py` runs them through Triton's, without this file."""

from contextlib import ExitStack
from pathlib import Path

import pytest

import gluon


class Device:
    def __init__(self, target, monkeypatch):
        self.target, self.warp_size, self.code = target, gluon.device_of().warp_size, ""
        launcher = gluon.JITFunction.__getitem__

        def launch(kernel, grid, args, options):
            self.code = launcher(kernel, grid)(*args, **options).asm["llir"]

        monkeypatch.setattr(gluon.JITFunction, "__getitem__", lambda *on: lambda *args, **kw: launch(*on, args, kw))

    def put(self, array):
        return array.copy()

    get = put


@pytest.fixture
def on(monkeypatch):
    def choose(target):
        stack.enter_context(gluon.device(f"emu:{target}"))
        return Device(target, monkeypatch)

    with ExitStack() as stack:
        yield choose


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if Path(__file__).parent in item.path.parents:
            item.add_marker(pytest.mark.slow)
