"""Chooses the kernel and the tiling for the gradients of softmax and the norms."""

from __future__ import annotations

from typing import Any, NamedTuple

import cudalang as cl
from cudalang.kernels import operands
from cudalang.kernels.rows.dealing import WARP, RowTiling
from cudalang.kernels.rows.gradient_kernels import (
    ADDERS,
    MAX_WARPS,
    SPARE_VECTORS,
    add_partials,
    staged_gradients,
    streamed_gradients,
)
from cudalang.kernels.rows.layout import Rows, rows_of

PIECES = 4  # that a thread holds, unless the row needs more
MAX_COLUMNS = 32  # that a thread holds; their two sums take half its registers
STAGED_BYTES = 128 << 10  # on their way to one multiprocessor, at most
MAX_STAGES = 4
STREAMED_PIECES = 2  # and twice as many single elements
_STATIC_BYTES = 2 << 10  # of shared memory


class _Plan(NamedTuple):
    lanes: int
    threads: int  # in a team
    teams: int
    pieces: int
    stages: int  # 0 if the rows cannot be staged


def _staging(stream: Any, rows: Rows, weight: Any) -> _Plan:
    """One block fills a multiprocessor, so that there are few partial sums."""
    vectors = max(rows.width // rows.vector - rows.ragged, 1)
    lanes = WARP  # a ragged row has up to 16 single elements, and a thread has registers for one
    while lanes > (16 if rows.ragged else 4) and vectors <= lanes // 2 * PIECES:
        lanes //= 2
    teams = max(MAX_WARPS * WARP // (cl.cdiv(vectors, lanes * PIECES) * lanes), 1)
    pieces = cl.cdiv(vectors, MAX_WARPS * WARP // teams // lanes * lanes)
    threads = cl.cdiv(vectors, lanes * pieces) * lanes
    held = teams * threads * pieces
    stage = 2 * held * operands.ALIGNMENT
    weights = 0 if weight is None else held * rows.vector * weight.dtype.itemsize
    spare = teams * SPARE_VECTORS * operands.ALIGNMENT * rows.ragged + _STATIC_BYTES
    room = cl.device_properties(stream).max_shared_memory_per_block - weights - spare
    fits = rows.rank == 1 and rows.vector > 1 and pieces * rows.vector <= MAX_COLUMNS
    stages = min(min(room, STAGED_BYTES) // stage, MAX_STAGES)
    return _Plan(lanes, threads, teams, pieces, max(stages, 0) if fits else 0)


def differentiate_rows(stream: Any, arrays: Any, op: Any, sums: Any) -> None:
    """Write the gradient of `arrays[0]` to `arrays[2]`, and those of the weight and the bias to `sums`."""
    rows, multiprocessors = rows_of(arrays, (op.weight,)), cl.device_properties(stream).multiprocessor_count
    plan, capability = _staging(stream, rows, op.weight), cl.get_compute_capability(stream)
    is_staged = plan.stages > 0 and capability >= (8, 0)
    pieces = STREAMED_PIECES if rows.vector > 1 else 2 * STREAMED_PIECES
    warps = min(max(cl.cdiv(rows.width // rows.vector, pieces * WARP), 1), MAX_WARPS)
    if not is_staged:
        most = multiprocessors * (2 * MAX_WARPS // warps)
    elif rows.ragged:  # rows whose numbers differ by a multiple of `vector` are aligned alike
        most = max(multiprocessors // rows.vector, 1) * rows.vector
    else:
        most = multiprocessors
    blocks = 0 if rows.width == 0 else min(rows.count, most)
    partials = tuple([cl.empty_like(each, (blocks, rows.width), cl.float32, stream=stream) for each in sums])
    if blocks > 0 and is_staged:
        scope = "block" if plan.threads > WARP else "warp"
        tiling = RowTiling(rows.vector, plan.pieces, plan.lanes, rows.ragged, scope)
        arguments = arrays, partials, op, rows.layouts()[0][1], tiling, plan.stages
        cl.launch(stream, blocks, (plan.threads, plan.teams), staged_gradients, arguments)
    elif blocks > 0:
        tiling = RowTiling(rows.vector, pieces, WARP, rows.ragged, "block")
        for fits, layout in rows.layouts():
            if fits:
                cl.launch(
                    stream, blocks, warps * WARP, streamed_gradients, (arrays, partials, op, layout, tiling)
                )
    if sums:
        grid, early = (cl.cdiv(rows.width, WARP), len(sums)), capability >= (9, 0)
        cl.launch(
            stream,
            grid,
            (WARP, ADDERS),
            add_partials,
            (partials, sums, blocks),
            programmatic_dependent_launch=early,
        )
