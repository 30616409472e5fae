"""Each step from the naive matmul to the fast one runs, and passes its own check."""

import runpy
from pathlib import Path

import pytest

STEPS = sorted((Path(__file__).parent.parent / "examples" / "matmul").glob("step*.py"))


@pytest.mark.parametrize(
    "path",
    [
        pytest.param(path, id=path.name, marks=pytest.mark.needs("sm_90a" if step > 2 else "sm_75"))
        for step, path in enumerate(STEPS, 1)
    ],
)
def test_step(path, capsys):
    runpy.run_path(str(path), run_name="__main__")
    assert "is right" in capsys.readouterr().out
