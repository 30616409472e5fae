"""Turns narrow fields of words into numbers, two at a time, by placing them in the bits of 16-bit floats."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import cudalang as cl
from cudalang.layouts.fragments import Layout, reach
from cudalang.tile.device.padding import as_index
from cudalang.tile.recording.buffers import Team

_BOTH = 0x10001  # repeats a number in both halves of a word


class _Half(NamedTuple):
    fraction_bits: int
    bias: int  # of the exponent


_HALVES = {cl.float16: _Half(10, 15), cl.bfloat16: _Half(7, 127)}


@cl.static_def
def unpack_registers(
    team: Team, words: Any, layout: Layout, bits: int, is_fp4: bool, is_interleaved: bool, dtype: cl.DType
) -> Any:
    """`words` has, for each register of `layout`, the packed integer that holds its element."""
    count, is_signed = words.dtype.bitwidth // bits, words.dtype.is_signed_integer
    first = as_index(layout.first_element(team.thread())[-1])

    @functools.cache
    def shift_for(move: int) -> Any:
        if not is_interleaved:
            return (first + move) % count * bits
        eighth = (
            move // 8 if reach(layout.threads, len(layout.shape) - 1) + move % 8 < 8 else (first + move) // 8
        )
        return eighth % (count // 2) * bits + (move if layout.run % 2 == 0 else first + move) % 2 * 16

    shifts = [shift_for(offset[-1] % (4 * count if is_interleaved else count)) for offset in layout.offsets()]
    if dtype.format is None:
        wide = words.astype(cl.int32 if is_signed else cl.uint32)
        return cl.Vector(*[x << 32 - bits - at >> 32 - bits for x, at in zip(wide, shifts, strict=True)])
    half, together = dtype if dtype in _HALVES else cl.float16, 2 - layout.run % 2
    pairs = [
        words[at].astype(cl.uint32) >> shifts[at]
        if is_interleaved
        else _spread(words[at], shifts[at], bits, together)
        for at in range(0, len(words), together)
    ]
    fields = cl.Vector(*pairs)
    numbers = _from_fp4(fields, half) if is_fp4 else _from_integers(fields, bits, is_signed, half)
    return numbers[:: 2 // together]


def _spread(word: Any, shift: Any, bits: int, count: int) -> Any:
    """Move `count` fields, from `shift` on, to the bottoms of the two halves. Other bits may be set."""
    if count * bits == 8 and word.dtype.bitwidth > 8:
        fields = cl.byte_permute(word.astype(cl.uint32), 0, 0x4440 + shift // 8)
    else:
        fields = word.astype(cl.uint32) >> shift & (1 << count * bits) - 1
    return fields * (1 + (1 << 16 - bits))


def _from_integers(fields: Any, bits: int, is_signed: bool, half: cl.DType) -> Any:
    """A power of two whose last place is 1, with a field as its fraction, is their sum."""
    fraction_bits, bias = _HALVES[half]
    offset = is_signed << bits - 1  # flipping the sign bit adds this
    power = bias + fraction_bits << fraction_bits
    # lop3 takes one constant, and ptxas would load another for each word. So it is not told that this is one.
    mask = ((1 << bits) - 1) * _BOTH * cl.popcount(cl.nvvm.read_ptx_sreg_lanemask_eq()).astype(cl.uint32)
    sums = (fields & mask ^ (power | offset) * _BOTH).reinterpret_as_vector(half, 2 * len(fields))
    return cl.fma(sums, 1, -(1 << fraction_bits) - offset)  # sm_80 has no other arithmetic on bfloat16


def _from_fp4(fields: Any, half: cl.DType) -> Any:
    """The same sign, exponent and fraction in a wider float are too small by the difference in bias."""
    fraction_bits, bias = _HALVES[half]
    small = (fields & 8 * _BOTH) << 12 | (fields & 7 * _BOTH) << fraction_bits - 1
    return cl.fma(small.reinterpret_as_vector(half, 2 * len(fields)), 2.0 ** (bias - 1), -0.0)
