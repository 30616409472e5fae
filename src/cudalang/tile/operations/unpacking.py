"""`tile.unpack`."""

from __future__ import annotations

import cudalang as cl
from cudalang.ir.protocol import describe
from cudalang.layouts.fragments import checked_shape
from cudalang.ops.core.arguments import constant_of, expect_flag, wrong_value
from cudalang.ops.core.builtin import builtin
from cudalang.tile.allocation import element_type
from cudalang.tile.operations.arguments import expect_tile
from cudalang.tile.recording import steps
from cudalang.tile.recording.program import record
from cudalang.tile.values import Fragment


@builtin
def unpack(source: Fragment, bits: int | cl.DType, dtype: cl.DType, *, interleaved: bool = False) -> Fragment:
    """Split each integer of `source` into narrow numbers, lowest bits first, along the last axis.

    `bits` is 4 or 2 for integers, which are signed if the type of `source` is, or `cl.float4_e2m1fn`.
    A `dtype` of `float16` or `bfloat16` takes a few instructions for each pair, and no conversion.

    With `interleaved`, each four 32-bit words share their elements as a product's threads do, which halves
    the instructions. If a word has `2 * h` fields, field `f` of word `w` is element
    `f % h * 8 + w * 2 + f // h` of the four words'.
    """
    *rows, columns = expect_tile(source, "source", Fragment).shape
    if not source.dtype.is_integer or source.dtype.bitwidth > 32:
        raise wrong_value(f"source must hold integers of 8, 16 or 32 bits, not {source.dtype}")
    is_fp4 = bits is cl.float4_e2m1fn
    width = 4 if is_fp4 else constant_of(bits)
    if type(width) is not int or width not in (2, 4):
        raise wrong_value(f"bits must be 2, 4 or cl.float4_e2m1fn, not {describe(bits)}")
    if element_type(dtype).format is None and is_fp4:
        raise wrong_value(f"fp4 unpacks to a float type, not to {dtype}")
    if expect_flag(interleaved, "interleaved") and (source.dtype.bitwidth != 32 or columns % 4):
        raise wrong_value(f"interleaved needs rows of 32-bit words in fours, not {columns} of {source.dtype}")
    result = Fragment.new(checked_shape((*rows, columns * source.dtype.bitwidth // width)), dtype)
    record(steps.Unpack(source, width, is_fp4, interleaved, result))
    return result
