"""The emulator has to get NumPy's answer, and raise no false alarm, on code that Triton emits."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
def test_tritons_code_in_both_schedules(tmp_path):
    if not importlib.util.find_spec("triton"):
        pytest.skip("needs Triton")
    files = sorted(map(str, Path(__file__).with_name("calibration").glob("*.py")))
    for seed in ("", "1"):
        environment = os.environ | {"TRITON_CACHE_DIR": str(tmp_path), "GLUON_EMULATOR_SHUFFLE": seed}
        command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *files]
        done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=900)
        assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-2000:]
