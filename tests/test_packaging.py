"""The package as a new user gets it: in a fresh environment, outside the checkout, with no compiler on the path."""

import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PORTED = Path(__file__).parent / "compat" / "ported.py"

pytestmark = pytest.mark.slow


def run(*command, **keywords):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=600, **keywords)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A repository with the working tree's files, so that building leaves nothing in the checkout."""
    if not shutil.which("git"):
        pytest.skip("needs git")
    copy = tmp_path_factory.mktemp("source")
    for name in ("gluon", "runtime"):
        shutil.copytree(ROOT / name, copy / name, ignore=shutil.ignore_patterns("__pycache__", "*.egg-info"))
    for file in (ROOT / "pyproject.toml", *ROOT.glob("README*"), *ROOT.glob("LICENSE*")):
        shutil.copy(file, copy)
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
    for arguments in (["init"], ["add", "."], [*identity, "commit", "-m", "Copy"]):
        run("git", *arguments, cwd=copy)
    return copy


@pytest.fixture(scope="module")
def wheel(source, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "-w", folder, source)
    return next(folder.glob("*.whl"))


def test_the_wheel_is_pure_and_complete(source, wheel):
    tracked = run("git", "ls-files", "gluon", "runtime", cwd=source).split()
    packed = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
    assert wheel.name.endswith("-py3-none-any.whl") and packed == {name.removeprefix("runtime/") for name in tracked}


def test_a_fresh_environment_works_from_a_wheel_and_from_git(source, wheel, tmp_path):
    programs = tmp_path / "environment" / "bin"
    run(sys.executable, "-m", "venv", programs.parent)
    bare = {"cwd": tmp_path, "env": {"PATH": str(programs), "HOME": str(tmp_path), "GLUON_DEVICE": "emu:sm_90"}}
    shutil.copy(PORTED, tmp_path)
    for arguments in ([wheel], ["--force-reinstall", "--no-deps", f"git+{source.as_uri()}"]):
        run(programs / "python", "-I", "-m", "pip", "install", "--no-compile", *arguments, cwd=tmp_path)
        assert "ptxas" in run(programs / "gluon", "doctor", **bare)
        assert run(programs / "gluon", "run", "ported.py", **bare) == "done\n"
    installed = run(programs / "python", "-m", "pip", "list", **bare).lower()
    assert "torch" not in installed and "triton" not in installed
