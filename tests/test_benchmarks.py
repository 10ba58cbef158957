"""The kernels that are timed against Triton's give NumPy's results, at small sizes."""

from importlib import import_module
from pathlib import Path

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.target("sm_90")]


def test_the_kernels_from_identical_source(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parent.parent / "benchmarks")
    cases, kernels = import_module("shared_cases"), import_module("shared_kernels")
    for name, case in cases.CASES.items():
        launch = case(kernels, cases.HostArrays())
        launch()
        assert launch.error() <= launch.tolerance, name
