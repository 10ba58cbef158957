"""Runs a script as a user without a GPU would."""

import os
import subprocess
import sys


def run_on_emulator(script, *, cwd, path=()):
    """Gives what it printed. `path` adds folders to import from."""
    folders = [*map(str, path), *filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))]
    environment = {**os.environ, "CUDA_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": "", "GLUON_DEVICE": ""}
    environment["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, folders))
    command = [sys.executable, script]
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout
