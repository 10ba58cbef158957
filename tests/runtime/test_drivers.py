"""Runs the cases of on_standin/ against each stand-in driver, in a process of their own."""

import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import gluon_runtime

BINDINGS = {"cuda": "cuda", "hip": "rocm"}


@pytest.mark.parametrize(
    "vendor, marks", [("cuda", "not slow"), ("hip", "not slow"), pytest.param("cuda", "slow", marks=pytest.mark.slow)]
)
def test_against_a_standin_driver(vendor, marks):
    if not shutil.which("gcc") or not importlib.util.find_spec(BINDINGS[vendor]):
        pytest.skip("needs gcc and the vendor's binding")
    files = sorted(map(str, Path(__file__).with_name("on_standin").glob("cases_*.py")))
    environment = {**os.environ, "STANDIN": vendor, "GLUON_DEVICE": "", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", "-m", marks, *files]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize("name, words", [("cuda", "CUDA driver"), ("hip", "ROCm")])
def test_a_missing_driver_is_named(name, words):
    try:
        gluon_runtime.device(name)
    except gluon_runtime.LaunchError as error:
        assert words in str(error) and "emu:" in str(error)
    else:
        pytest.skip("the driver is present")
