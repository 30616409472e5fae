"""Conversions that LLVM 7 cannot express: narrow floats, directed rounding, saturation."""

from typing import Any

from cudalang.isa.gates import ANYWHERE, BLACKWELL_FAMILIES, SM80, SM89, SM90, Gate
from cudalang.isa.instruction import Instruction
from cudalang.isa.rows.common import FLAG, ROUNDINGS

_INTEGERS = ("s32", "u32", "s64", "u64")
_NEAREST_OR_ZERO = ("rn", "rz")
_HALVES = {"f16": ANYWHERE, "bf16": SM80}
_FP8 = ("e4m3", "e5m2")


def _narrowing_rule(m: Any) -> Gate | str:
    if m.source == m.to:
        return "a conversion needs two different types"
    if m.to == "f64" and m.source == "f32":
        return "widening a float does not round"
    if m.to == "bf16":
        return SM80 if m.source == "f32" and m.rounding in _NEAREST_OR_ZERO else SM90
    return ANYWHERE


ROUND_TO_FLOAT = Instruction(
    "<source>.to.<to>.<rounding>",
    "cvt.<rounding>.<to>.<source> $=result:<to>, $x:<source>;",
    rule=_narrowing_rule,
    to=("f16", "bf16", "f32", "f64"),
    source=("f32", "f64", *_INTEGERS),
    rounding=ROUNDINGS,
)
FLOAT_TO_INTEGER = Instruction(
    "<source>.to.<to>.<rounding>",
    "cvt.<rounding>i.<to>.<source> $=result:<to>, $x:<source>;",
    to=_INTEGERS,
    source=("f32", "f64"),
    rounding=ROUNDINGS,
)
ROUND_TO_INTEGRAL = Instruction(
    "round.<rounding>.<type>",
    "cvt.<rounding>i.<type>.<type> $=result:<type>, $x:<type>;",
    type=("f32", "f64"),
    rounding=ROUNDINGS,
)
HALF_TO_FLOAT = Instruction("f16.to.f32", "cvt.f32.f16 $=result:f32, $x:f16;")
FLOATS_TO_HALF_PAIR = Instruction(
    "ff2<to>x2.<rounding><relu?.relu><saturate?.satfinite>",
    "cvt.<rounding><relu?.relu><saturate?.satfinite>.<to>x2.f32 $=pair:b32, $hi:f32, $lo:f32;",
    SM80,
    to=_HALVES,
    rounding=_NEAREST_OR_ZERO,
    relu=FLAG,
    saturate=FLAG,
)
FLOAT_TO_TF32 = Instruction(
    "f2tf32.<rounding>",
    "cvt.<rounding>.tf32.f32 $=result:tf32, $x:f32;",
    rounding={"rna": SM80, "rn": SM90, "rz": SM90},
)
FLOATS_TO_FP8_PAIR = Instruction(
    "ff.to.<to>x2.rn<relu?.relu>",
    "cvt.rn.satfinite<relu?.relu>.<to>x2.f32 $=pair:b16, $hi:f32, $lo:f32;",
    SM89,
    to=_FP8,
    relu=FLAG,
)
FP8_PAIR_TO_HALVES = Instruction(
    "<source>x2.to.f16x2.rn<relu?.relu>",
    "cvt.rn<relu?.relu>.f16x2.<source>x2 $=pair:b32, $x:b16;",
    SM89,
    source=_FP8,
    relu=FLAG,
)
# Inline assembly has no 8-bit registers, so fp4 pairs travel in 16-bit ones.
FLOATS_TO_FP4_PAIR = Instruction(
    "ff.to.e2m1x2.rn<relu?.relu>.satfinite",
    "{ .reg .b8 pair; cvt.rn.satfinite<relu?.relu>.e2m1x2.f32 pair, $hi:f32, $lo:f32;"
    " cvt.u16.u8 $=pair:b16, pair; }",
    BLACKWELL_FAMILIES,
    relu=FLAG,
)
FP4_PAIR_TO_HALVES = Instruction(
    "e2m1x2.to.f16x2.rn<relu?.relu>",
    "{ .reg .b8 pair; cvt.u8.u16 pair, $x:b16; cvt.rn<relu?.relu>.f16x2.e2m1x2 $=pair:b32, pair; }",
    BLACKWELL_FAMILIES,
    relu=FLAG,
)
