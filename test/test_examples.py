"""Every example, and every Python block in the manual, runs and passes its own checks."""

import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
NEEDS = {
    "double_buffer.py": "sm_80",
    "tma_copy.py": "sm_90",
    "tile_blocksparse_copy.py": "sm_90",
    "tile_matmul.py": "sm_80",
    "tile_attention.py": "sm_80",
}


def documented_scripts():
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]:
        blocks = re.findall(
            r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.MULTILINE | re.DOTALL
        )
        yield from (pytest.param(block, id=f"{page.name}-{at}") for at, block in enumerate(blocks, start=1))


@pytest.mark.parametrize(
    "path",
    [
        pytest.param(path, id=path.name, marks=pytest.mark.needs(NEEDS.get(path.name, "sm_75")))
        for path in sorted(ROOT.glob("examples/*.py"))
    ],
)
def test_example(path, capsys):
    runpy.run_path(str(path), run_name="__main__")
    assert capsys.readouterr().out


@pytest.mark.needs("sm_90a")
@pytest.mark.parametrize("source", list(documented_scripts()))
def test_documented_script(source, tmp_path):
    script = tmp_path / "script.py"
    script.write_text(source, encoding="utf-8")
    runpy.run_path(str(script), run_name="__main__")
