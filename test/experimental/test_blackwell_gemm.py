import runpy
from pathlib import Path

SCRIPT = Path(__file__).parents[2] / "experimental" / "blackwell" / "gemm.py"


def test_the_script_assembles_and_matches_numpy(capsys):
    runpy.run_path(str(SCRIPT), run_name="__main__")
    assert capsys.readouterr().out.count("matches NumPy on the simulator") == 2
