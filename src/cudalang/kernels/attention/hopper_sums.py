"""The float32 sums that attention's gradients on Hopper pass through, and the kernels that round them.

The queries' sums are stored in patches of 16 rows by 64 columns, each in the order of a warp's registers.
"""

from __future__ import annotations

from typing import Any

import cudalang as cl
from cudalang import tile
from cudalang.kernels.attention.shares import Shares
from cudalang.layouts.mma import WARP_ROWS

PATCH_COLUMNS = 64
PATCH = WARP_ROWS * PATCH_COLUMNS
BLOCK_SUMS = 8 * PATCH
ROWS = 16  # of a block that adds parts


def patch_at(dq_sums: Any, head: Any, row: Any, panel: Any) -> Any:
    """The first of a patch's sums. `row` is its first."""
    return dq_sums.pointer((head, row, 0)) + panel * PATCH


@cl.kernel(thread_count=256)
def round_patches(dq_sums: Any, dq: Any, scale: float, dim: cl.Constant[int]) -> None:
    """A warp takes a patch, and a lane squares of two rows by eight columns, which four lanes had summed."""
    batches, _, length, columns = dq.shape
    band, panel = divmod(cl.block_index(0) * 8 + cl.warp_index(), dim // PATCH_COLUMNS)
    head, first = divmod(band * WARP_ROWS, dq_sums.shape[1])
    batch, top = divmod(first, dq_sums.shape[1] // batches)
    line, member = divmod(cl.lane_index(), 4)
    patch = patch_at(dq_sums, head, first, panel) + 16 * line
    squares = {at: (patch + 128 * (member + at)).load(count=16, alignment=16) for at in (0, 4)}
    for at, square in squares.items():
        for half in cl.static_iter(range(2)):
            row, column = top + line + 8 * half, panel * PATCH_COLUMNS + 8 * (member + at)
            sums = cl.Vector(*[square[4 * lane + 2 * half :][:2] for lane in range(4)])
            if row < length and column < columns:
                dq.pointer((batch, head, row, column)).store((sums * scale).astype(dq.dtype), alignment=16)


@cl.kernel(thread_count=256)
def add_parts(parts: Any, dk: Any, dv: Any, shares: Shares, dim: cl.Constant[int]) -> None:
    index, top = cl.block_index(0), cl.block_index(1) * ROWS
    batch, head, start = shares.tile(shares.whole_tiles + index)
    for kind, gradient in enumerate((dk, dv)):
        total, part = tile.fragment((ROWS, dim), cl.float32), tile.fragment((ROWS, dim), cl.float32)
        tile.clear(total)
        for at in range(shares.parts.value):
            tile.copy(parts, part, origin=(index * shares.parts.value + at, kind, top, 0))
            total += part
        tile.copy(total, gradient, origin=(batch, head, start + top, 0))
