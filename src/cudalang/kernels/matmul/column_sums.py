"""Sums the rows of a matrix in a fixed order, for the gradients of biases and scales."""

from __future__ import annotations

from typing import Any

import cudalang as cl
from cudalang import tile
from cudalang.kernels.matmul.batches import with_axis

_ROWS, _COLUMNS = 32, 128
_BLOCKS_PER_MULTIPROCESSOR = 4
_FEWEST_ROWS = 8 * _ROWS  # that are worth a part of their own


@cl.host_entry
def column_sums(x: Any, like: Any) -> Any:
    """Return the sum of each column, in the type of `like`."""
    out = cl.empty_like(like, x.shape[1])
    sum_columns(x, out)
    return out


def sum_columns(x: Any, out: Any) -> None:
    """For a host entry. A tall matrix is summed in parts first, so that it fills the GPU."""
    strips = cl.cdiv(len(out), _COLUMNS)
    if strips == 0:
        return
    blocks = _BLOCKS_PER_MULTIPROCESSOR * cl.device_properties().multiprocessor_count
    parts = min(blocks // strips, len(x) // _FEWEST_ROWS)
    if parts > 1:
        partial = cl.empty_like(x, (parts, len(out)), cl.float32)
        cl.launch(None, (strips, parts), None, _sum_parts, (x, partial))
        cl.launch(None, strips, None, _sum_parts, (partial, with_axis(out, 0)))
    else:
        cl.launch(None, strips, None, _sum_parts, (x, with_axis(out, 0)))


@cl.kernel(thread_count=256)
def _sum_parts(x: Any, out: Any) -> None:
    values, sums = (tile.fragment((_ROWS, _COLUMNS), cl.float32) for _ in range(2))
    left, part = _COLUMNS * cl.block_index(0), cl.block_index(1)
    tile.clear(sums)
    for step in cl.range(part, cl.cdiv(len(x), _ROWS), cl.block_count(1), unroll=2):
        tile.copy(x, values, origin=(_ROWS * step, left))
        sums += values
    tile.copy(tile.reduce(sums, "add", axis=0), out, origin=(part, left))
