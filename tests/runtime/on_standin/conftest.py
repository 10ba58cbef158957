import itertools
import os

import pytest

import gluon.compiler.function  # noqa: F401  It supplies the native launcher.
import gluon_runtime
from gluon_runtime import Kernel, native
from gluon_runtime.dispatch import forget_all
from gluon_runtime.elements import ITEMSIZE
from gluon_runtime.program import Metadata, Param, Program
from support import standin

_serial = itertools.count()


@pytest.fixture(scope="session")
def loaded_driver(tmp_path_factory):
    return {"cuda": standin.Cuda, "hip": standin.Hip}[os.environ["STANDIN"]](tmp_path_factory.mktemp("driver"))


@pytest.fixture
def driver(loaded_driver):
    loaded_driver.launches.clear()
    loaded_driver.calls.clear()
    loaded_driver.failures.clear()
    loaded_driver.sizes.clear()
    loaded_driver.on_launch = None
    return loaded_driver


@pytest.fixture(params=["python", "native"] if os.environ.get("STANDIN") == "cuda" else ["python"])
def launcher(request, monkeypatch):
    monkeypatch.setenv("GLUON_NATIVE_LAUNCHER", str(request.param == "native"))
    monkeypatch.setattr(native, "_launched_once", None)  # so that no test depends on being the first
    forget_all()
    return request.param


@pytest.fixture
def gpu(driver, launcher):
    return gluon_runtime.device(os.environ["STANDIN"])


@pytest.fixture
def cuda(gpu):
    if gpu.kind != "cuda":
        pytest.skip("is about CUDA")
    return gpu


@pytest.fixture
def make(driver, gpu):
    """A kernel with parameters such as "*fp32" or "i32", or `Param`s."""

    def make(*spellings, **fields):
        params, sizes = [], []
        for name, param in zip("abcdefghijklmn", spellings):
            if isinstance(param, str):
                param = Param(name, "pointer" if param[0] == "*" else "scalar", param.lstrip("*"))
            params.append(param)
            if param.tile:
                rank = len(param.tile.box)
                sizes += [128 if gpu.kind == "cuda" else 8, *[4] * rank, *[8] * rank]
            else:
                sizes.append(8 if param.kind == "pointer" else ITEMSIZE[param.dtype])
        metadata = Metadata(f"k{next(_serial)}", gpu.target, tuple(params), 4, gpu.warp_size, **fields)
        driver.sizes[metadata.name] = sizes + [8] * bool(metadata.global_scratch)
        return Kernel(Program(metadata, b"binary", ""))

    return make
