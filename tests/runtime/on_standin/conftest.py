import os

import pytest

import gluon_runtime
from support import standin


@pytest.fixture(scope="session")
def loaded_driver(tmp_path_factory):
    return {"cuda": standin.Cuda, "hip": standin.Hip}[os.environ["STANDIN"]](tmp_path_factory.mktemp("driver"))


@pytest.fixture
def driver(loaded_driver):
    loaded_driver.launches.clear()
    loaded_driver.calls.clear()
    loaded_driver.failures.clear()
    loaded_driver.on_launch = None
    return loaded_driver


@pytest.fixture
def gpu(driver):
    return gluon_runtime.device(os.environ["STANDIN"])


@pytest.fixture
def cuda(gpu):
    if gpu.kind != "cuda":
        pytest.skip("is about CUDA")
    return gpu
