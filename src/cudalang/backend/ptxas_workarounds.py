"""Rewrites PTX that ptxas would assemble wrongly. Only ptxas sees the result."""

from __future__ import annotations

import re
from collections import defaultdict

from cudalang.ir.dataflow import reachable

_NARROW_NEGATION = re.compile(r"\t(?:(neg|abs)\.s16 \t(%rs\d+)|sub\.s16 \t(%rs\d+), 0), (%rs\d+);")

# Between any two of 1.0, -1.0, -0.0 and a register, whose value ptxas may work out.
_FLOAT_CHOICE = re.compile(r"\bselp\.f32\s+%\w+(?:,\s*(?:%\w+|0f[3B]F800000|0f80000000)){2},")

_REGISTER_BITS = {"rs": 16, "r": 32, "f": 32, "rd": 64, "fd": 64}  # by libNVVM's prefix
_FLOAT_CONVERSION = re.compile(
    rf"(?:@!?[%\w]+\s+)?\bcvt\S*\.b?f(?:16|32|64)\b\S*\s+[%\w]+,\s*(%({'|'.join(_REGISTER_BITS)})\d+);"
)
_COPY = re.compile(r"\b(mov|selp|set|cvt|and|or|xor)\.\S+\s+(\{[^}]*\}|[%\w]+),([^;]*);")
_NAME = re.compile(r"[-%\w]+")


def apply(ptx: str) -> str:
    ptx = _FLOAT_CHOICE.sub(_between_bits, ptx)
    return _with_opaque_truth_values(_NARROW_NEGATION.sub(_widened, ptx))


def _between_bits(choice: re.Match[str]) -> str:
    """ptxas takes a choice between the floats ±1.0 and -0.0 for a truth value, whose zero has no sign."""
    return choice[0].replace(".f32", ".b32").replace(" 0f", " 0x")


def _widened(negation: re.Match[str]) -> str:
    """ptxas 13.0 gives 32768 for the 16-bit negation or absolute value of -32768, but truncates rightly."""
    opcode, result, operand = negation[1] or "neg", negation[2] or negation[3], negation[4]
    steps = f"cvt.s32.s16 %wide, {operand}; {opcode}.s32 %wide, %wide; cvt.u16.u32 {result}, %wide;"
    return f"\t{{ .reg .s32 %wide; {steps} }}"


def _with_opaque_truth_values(ptx: str) -> str:
    """ptxas takes a choice of 1 or 0 through conversions as that number, even if its bits change their type.

    So it finds the bits of float16(flag) to be 1, and the float32 with the bits of a flag to be 1.0.
    A maximum with 0 ends that reasoning, and ptxas removes it later.
    """
    suspects = _possible_truth_values(ptx) if _FLOAT_CONVERSION.search(ptx) else set()

    def guarded(conversion: re.Match[str]) -> str:
        source, bits = conversion[1], _REGISTER_BITS[conversion[2]]
        steps = f"mov.b{bits} %same, {source}; max.u{bits} %same, %same, 0; mov.b{bits} {source}, %same;"
        return f"{{ .reg .b{bits} %same; {steps} }} " * (source in suspects) + conversion[0]

    return _FLOAT_CONVERSION.sub(guarded, ptx) if suspects else ptx


def _possible_truth_values(ptx: str) -> set[str]:
    """The registers that a 1 can reach. Those that are only masked or flipped with one are not among them."""
    copies: dict[str, list[str]] = defaultdict(list)
    for opcode, results, operands in _COPY.findall(ptx):
        for operand in ["1"] if opcode == "set" else _NAME.findall(operands):
            if operand != "1" or opcode in ("mov", "selp", "set"):
                copies[operand] += _NAME.findall(results)
    return reachable(["1"], copies)
