"""The emulator has to get NumPy's answer from the IR that Triton emits, which is known to work on hardware."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from support.amd_kernels import TARGETS

HERE = Path(__file__).parent


@pytest.mark.slow
@pytest.mark.parametrize("chosen", [*TARGETS, "not gfx"])
def test_tritons_code(chosen, tmp_path):
    """A process for each target: Triton aborts on fp8 conversions once it has compiled them for another."""
    pytest.importorskip("triton")
    paths = os.pathsep.join(map(str, (HERE.parents[1], HERE.parents[2] / "runtime")))
    environment = {"TRITON_CACHE_DIR": str(tmp_path)} | os.environ | {"PYTHONPATH": paths}
    options = ["-q", "--tb=short", "--noconftest", "-p", "support.amd_triton", "-p", "no:cacheprovider"]
    command = [sys.executable, "-m", "pytest", *options, "-k", chosen, *sorted(HERE.glob("calibration/test_*.py"))]
    finished = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert finished.returncode == 0, finished.stdout[-6000:] + finished.stderr[-2000:]
