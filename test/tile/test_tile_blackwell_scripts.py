import runpy
from pathlib import Path

import pytest

SCRIPTS = Path(__file__).parents[2] / "experimental" / "blackwell"


@pytest.mark.parametrize("name", ["gemm_warp_specialized.py", "gemm_persistent.py"])
def test_both_forms_assemble_and_match_numpy(name, capsys):
    runpy.run_path(str(SCRIPTS / name), run_name="__main__")
    assert capsys.readouterr().out.count("matches NumPy on the simulator") == 2
