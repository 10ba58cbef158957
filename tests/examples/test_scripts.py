"""Every example checks its own results, and runs with no argument and no GPU."""

from pathlib import Path

import pytest

from support.scripts import run_on_emulator

EXAMPLES = Path(__file__).parents[2] / "examples"
SCRIPTS = sorted(path for path in EXAMPLES.rglob("*.py") if '__name__ == "__main__"' in path.read_text())


@pytest.mark.slow
@pytest.mark.parametrize("script", SCRIPTS, ids=lambda path: str(path.relative_to(EXAMPLES)))
def test_an_example_runs(script, tmp_path):
    assert run_on_emulator(script, cwd=tmp_path)
