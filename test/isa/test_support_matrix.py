import runpy
from pathlib import Path

from cudalang.isa.rows import conversion, mbarrier

TOOL = runpy.run_path(str(Path(__file__).parents[2] / "tools" / "support_matrix.py"))


def cells(line):
    label, *marks = (cell.strip() for cell in line.strip("|").split("|"))
    return label, " ".join(target for target, mark in zip(TOOL["TARGETS"], marks, strict=True) if mark)


def test_the_page_is_current():
    assert TOOL["PAGE"].read_text(encoding="utf-8") == TOOL["page"](), "Run: python tools/support_matrix.py"


def test_a_line_narrows_its_instruction():
    base, layout = map(cells, TOOL["lines_of"](mbarrier.INITIALIZE))
    assert base[1].startswith("80 86 89 90 ")
    assert layout == ("↳ layout (PTX 9.3)", "90 90a 100 100f 100a 103a 120a")


def test_a_rule_is_told_by_the_choices_that_bring_it():
    *_, last = map(cells, TOOL["lines_of"](conversion.ROUND_TO_FLOAT))
    assert last == (
        "↳ to `bf16` with source `f64`, `s32`, `u32`, `s64`, `u64`",
        "90 90a 100 100f 100a 103a 120a",
    )
