"""Copies the operands that TMA and cp.async cannot read in place."""

from __future__ import annotations

from typing import Any

import cudalang as cl
from cudalang.kernels import operands
from cudalang.kernels.matmul import batches
from cudalang.layouts.mma import HALVES

_TILE = 32


def readable(array: Any, k_axis: int, stream: Any) -> tuple[Any, bool]:
    """Return the operand or a copy with aligned rows, and whether those run along K, as they must for bytes.

    `k_axis` is 0 or 1, and counts in each matrix.
    """
    if operands.has_aligned_rows(array, array.ndim - 2 + k_axis):
        return array, True
    if array.dtype in HALVES and operands.has_aligned_rows(array, array.ndim - 1 - k_axis):
        return array, False
    if k_axis:
        return _copied(array, stream), True
    return batches.swapped(_copied(batches.swapped(array), stream)), True


def with_aligned_rows(array: Any, stream: Any) -> Any:
    """Return the array or a copy, whose last axis is contiguous and starts at multiples of 16 bytes."""
    return array if operands.has_aligned_rows(array, array.ndim - 1) else _copied(array, stream)


def _copied(array: Any, stream: Any) -> Any:
    *batch, rows, columns = array.shape
    padded = columns + -columns % (operands.ALIGNMENT // array.dtype.itemsize)
    copy = cl.empty_like(array, (*batch, rows, padded), stream=stream)[..., :columns]
    transposing = abs(array.strides[-1]) > abs(array.strides[-2])
    tiles = batches.product((*batch, cl.cdiv(rows, _TILE), cl.cdiv(columns, _TILE)))
    cl.launch(stream, tiles, None, _repack, (array, copy, transposing))
    return copy


@cl.kernel(thread_count=(_TILE, 8))
def _repack(sources: Any, copies: Any, transposing: cl.Constant[bool]) -> None:
    """Copy through a shared tile, so that both sides are accessed along their shorter stride."""
    *stack, rows, columns = copies.shape
    grid = (*stack, cl.cdiv(rows, _TILE), cl.cdiv(columns, _TILE))
    *batch, down, across = batches.unravel(cl.block_index(0), grid)
    source, copy = (batches.matrix_of(each, tuple(batch)) for each in (sources, copies))
    tile = cl.shared_array((_TILE, _TILE + 1), copy.dtype)
    top, left, x = _TILE * down, _TILE * across, cl.thread_index(0)
    for y in range(cl.thread_index(1), _TILE, 8):
        i, j = (x, y) if transposing else (y, x)
        if top + i < rows and left + j < columns:
            tile[i, j] = source[top + i, left + j]
    cl.syncthreads()
    for y in range(cl.thread_index(1), _TILE, 8):
        if top + y < rows and left + x < columns:
            copy[top + y, left + x] = tile[y, x]
