"""Matrices spread over the registers of a warp: loads, stores and multiplication."""

from typing import Any

from cudalang.isa.gates import ANYWHERE, BLACKWELL_FAMILIES, SM80, SM89, SM90, Gate
from cudalang.isa.instruction import SYNCHRONIZES, Choice, Effects, Instruction
from cudalang.isa.rows.common import FLAG

_COUNTS = (1, 2, 4)


def _load_rule(m: Any) -> str | None:
    if m.shape == "m8n8":
        return "shape M8N8 takes no source_format" if m.source_format else None
    if m.shape == "m8n16":
        if m.transpose:
            return "shape M8N16 cannot be transposed"
        return None if m.source_format else "shape M8N16 needs a source_format"
    if not m.transpose:
        return "shape M16N16 needs transpose=True"
    return "count must be 1 or 2 with shape M16N16" if m.count == 4 else None


def _load_fields(m: Any) -> dict[str, Choice]:
    type = f"b8x16.{m.source_format}" if m.source_format else "b16" if m.shape == "m8n8" else "b8"
    return {"type": type, "registers": m.count * (2 if m.shape == "m16n16" else 1)}


LOAD_MATRIX = Instruction(
    "ldmatrix.sync.aligned.<shape>.x<count><transpose?.trans>.<type>",
    "ldmatrix.sync.aligned.<shape>.x<count><transpose?.trans>.shared.<type>"
    " {$=values:b32*<registers>}, [$src:shared];",
    ANYWHERE,
    SYNCHRONIZES,
    rule=_load_rule,
    derived=_load_fields,
    shape={"m8n8": ANYWHERE, "m8n16": BLACKWELL_FAMILIES, "m16n16": BLACKWELL_FAMILIES},
    count=_COUNTS,
    transpose=FLAG,
    source_format=(None, "b6x16_p32", "b4x16_p64"),
)
STORE_MATRIX = Instruction(
    "stmatrix.sync.aligned.<shape>.x<count><transpose?.trans>.<type>",
    "stmatrix.sync.aligned.<shape>.x<count><transpose?.trans>.shared.<type>"
    " [$dst:shared], {$values:b32*<count>};",
    SM90,
    SYNCHRONIZES,
    rule=lambda m: "shape M16N8 needs transpose=True" if m.shape == "m16n8" and not m.transpose else None,
    derived=lambda m: {"type": "b16" if m.shape == "m8n8" else "b8"},
    writes=("dst",),
    shape={"m8n8": ANYWHERE, "m16n8": BLACKWELL_FAMILIES},
    count=_COUNTS,
    transpose=FLAG,
)

_FP8, _INT8 = ("e4m3", "e5m2"), ("s8", "u8")
ELEMENT_BITS = {"f64": 64, "f32": 32, "s32": 32, "tf32": 32, "f16": 16, "bf16": 16}
ELEMENT_BITS |= dict.fromkeys(_FP8 + _INT8, 8)
# For each type of A: the types that B and the accumulator may have.
PARTNERS = {
    "f16": (("f16",), ("f32", "f16")),
    "bf16": (("bf16",), ("f32",)),
    "tf32": (("tf32",), ("f32",)),
    "f64": (("f64",), ("f64",)),
    **dict.fromkeys(_FP8, (_FP8, ("f32", "f16"))),
    **dict.fromkeys(_INT8, (_INT8, ("s32",))),
}
# For each type of A: its shapes as (m, k). n is always 8.
MMA_SHAPES: dict[str, dict[tuple[int, int], Gate]] = {
    "f16": {(16, 8): ANYWHERE, (16, 16): SM80},
    "bf16": {(16, 8): SM80, (16, 16): SM80},
    "tf32": {(16, 4): SM80, (16, 8): SM80},
    "f64": {(8, 4): SM80, (16, 4): SM90, (16, 8): SM90, (16, 16): SM90},
    **{type: {(16, 16): SM89, (16, 32): SM89} for type in _FP8},
    **{type: {(8, 16): ANYWHERE, (16, 16): SM80, (16, 32): SM80} for type in _INT8},
}


def type_conflict(m: Any) -> str | None:
    b_types, d_types = PARTNERS[m.a_type]
    if m.b_type not in b_types or m.d_type not in d_types:
        return f"{m.a_type} times {m.b_type} cannot be accumulated as {m.d_type}"
    return "saturate applies to 8-bit integers only" if m.saturate and m.d_type != "s32" else None


def register_type(element: str) -> str:
    return element if element in ("f32", "f64") else "b32"


def _mma_rule(m: Any) -> Gate | str:
    missing = f"{m.a_type} has no shape m{m.m}n8k{m.k}"
    return type_conflict(m) or MMA_SHAPES[m.a_type].get((m.m, m.k), missing)


def _mma_fields(m: Any) -> dict[str, Choice]:
    def registers(elements: int, type: str) -> str:
        bits = ELEMENT_BITS[type]
        return f"{register_type(type)}*{elements // 32 * bits // max(bits, 32)}"

    return {
        "a_registers": registers(m.m * m.k, m.a_type),
        "b_registers": registers(m.k * 8, m.b_type),
        "d_registers": registers(m.m * 8, m.d_type),
    }


MMA = Instruction(
    "mma.m<m>n8k<k>.row.col<saturate?.satfinite>.<d_type>.<a_type>.<b_type>",
    "mma.sync.aligned.m<m>n8k<k>.row.col<saturate?.satfinite>.<d_type>.<a_type>.<b_type>.<d_type>"
    " {$=d:<d_registers>}, {$a:<a_registers>}, {$b:<b_registers>}, {$c:<d_registers>};",
    ANYWHERE,
    Effects.ORDERED | Effects.CONVERGENT,
    rule=_mma_rule,
    derived=_mma_fields,
    m=(16, 8),
    k=(8, 4, 16, 32),
    a_type=tuple(PARTNERS),
    b_type=tuple(PARTNERS),
    d_type=("f32", "f16", "s32", "f64"),
    saturate=FLAG,
)
