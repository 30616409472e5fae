"""A kernel for functions of rows that need no sum along them, and its launch.

Its `op` has `pieces`, the vectors that a thread takes; `load(row, pieces)`, which gives something for each
piece; and `store(row, piece, loaded)`. So all of a thread's loads are in flight before its first store.
"""

from __future__ import annotations

from typing import Any

import cudalang as cl
from cudalang.kernels.rows.dealing import LINE_VECTORS, WARP, RowAxes, RowTiling, row_at
from cudalang.kernels.rows.layout import Rows

THREADS = 128
SKEWED_FROM = 1024  # vectors in a row; in a shorter one, the idle lanes could cost a block


@cl.kernel(max_threads_per_block=THREADS)
def map_pieces(arrays: Any, op: Any, layout: RowAxes, parts: Any, tiling: cl.Constant[RowTiling]) -> None:
    """A row is cut into `parts`, each of which goes to another block."""
    group, part = divmod(cl.uint32(cl.block_index(0)), parts)
    row = row_at(cl.int64(group) * cl.thread_count(1) + cl.thread_index(1), arrays, layout, tiling)
    pieces = row.pieces(cl.int32(part) * cl.thread_count(0) * tiling.pieces)
    for piece, loaded in zip(pieces, op.load(row, pieces), strict=True):
        op.store(row, piece, loaded)


def map_rows(stream: Any, arrays: Any, op: Any, rows: Rows) -> None:
    if rows.count == 0 or rows.width == 0:
        return
    pieces = op.pieces if rows.vector > 1 else 4
    vectors = max(rows.width // rows.vector - rows.ragged, 1)
    skewed = rows.vector > 1 and vectors >= SKEWED_FROM and rows.width % (LINE_VECTORS * rows.vector) != 0
    needed, threads = cl.cdiv(vectors + skewed * (LINE_VECTORS - 1), pieces), 4
    while threads < min(needed, THREADS):
        threads *= 2
    parts, height = cl.cdiv(needed, threads), THREADS // threads
    tiling = RowTiling(rows.vector, pieces, min(threads, WARP), rows.ragged, "block", skewed)
    for fits, layout in rows.layouts():
        if fits:
            blocks, arguments = (
                cl.cdiv(rows.count, height) * parts,
                (arrays, op, layout, cl.uint32(parts), tiling),
            )
            cl.launch(stream, blocks, (threads, height), map_pieces, arguments)
