"""Code that Triton 3.6 accepts gives the same dtypes, shapes and values here. See `support/ports.py` for the format."""

from importlib.util import find_spec
from pathlib import Path

import pytest

from support import ports

pytestmark = [pytest.mark.slow, pytest.mark.target("sm_90")]
CASES = [case for path in sorted(Path(__file__).with_name("ports").glob("*.txt")) for case in ports.read_cases(path)]


@pytest.fixture(scope="module")
def triton(tmp_path_factory):
    if not find_spec("triton"):
        pytest.skip("needs Triton")
    server = ports.Triton(tmp_path_factory.mktemp("triton"))
    yield server
    server.close()


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_a_port_behaves_as_under_triton(case, triton, tmp_path):
    theirs = triton.run(case)
    assert not isinstance(theirs, str), f"Triton: {theirs[-500:]}"
    assert not list(ports.differences(case, ports.run(case, tmp_path), theirs))
