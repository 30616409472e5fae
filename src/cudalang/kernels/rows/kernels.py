"""Kernels that scale each row by a summary of it: softmax and the norms.

Each thread summarises its pieces, the summaries are merged in one exchange, and the pieces are written.
"""

from __future__ import annotations

from typing import Any

import cudalang as cl
from cudalang.kernels.rows.dealing import WARP, Row, RowAxes, RowTiling, own_row, thread_in_row

MAX_WARPS = 128  # that share a row
RAGGED_LOOKAHEAD = 1  # pieces whose weights are loaded early; more cost registers, and so resident blocks


def _prepare_merge(tiling: RowTiling) -> Any:
    """The mbarrier on which a cluster's summaries count. Call it early, and nobody has to wait for it."""
    if tiling.scope != "cluster":
        return None
    filled = cl.shared_array(1, cl.mbarrier).pointer()
    if cl.thread_index(0) == 0:
        cl.mbarrier_initialize(filled, 1)
        cl.fence("RELEASE", "CLUSTER", restriction=cl.FenceRestriction.mbarrier_initialize())
    cl.barrier_arrive_cluster(aligned=True, memory_order="RELAXED")
    return filled


def merge_row(op: Any, own: cl.Vector, filled: Any, tiling: RowTiling) -> Any:
    """The summary of the whole row. Each warp publishes its own, and then merges everyone's."""
    summary = op.merge([own], tiling.lanes)
    if tiling.scope == "warp":
        return summary
    slots, size = cl.shared_array((MAX_WARPS, len(own)), cl.float32), 4 * len(own)
    lane, warps = cl.lane_index(), cl.thread_count(0) // WARP
    first = cl.thread_index(1) * warps
    slot = slots.pointer(first + thread_in_row(tiling) // WARP)
    if tiling.scope == "block":
        if lane == 0:
            slot.store(summary)
        cl.syncthreads()
    else:
        blocks = cl.block_in_cluster_count(0)
        warps *= blocks
        cl.barrier_wait_cluster(aligned=True)
        if cl.thread_index(0) == 0:
            cl.mbarrier_arrive_expect_transaction(filled, warps * size)
        if lane < blocks:
            their_slot = cl.map_shared_to_cluster(slot, lane)
            cl.store_async_cluster(their_slot, summary, cl.map_shared_to_cluster(filled, lane))
        cl.mbarrier_wait_parity(filled, 0)  # so no block ends before the stores into it have landed
    mine = [
        lane + i for i in cl.static_iter(range(0, MAX_WARPS if tiling.scope == "cluster" else WARP, WARP))
    ]
    empty = cl.Vector(*op.empty)
    summaries = [slots.pointer(first + i).load(count=len(own), mask=i < warps, fill=empty) for i in mine]
    return op.merge([cl.Vector(each) for each in summaries], WARP)


def _start_writing(row: Row, pieces: Any, op: Any) -> Any:
    """Starts loading weights, and returns a function that writes the pieces, given their values by index."""
    ahead = RAGGED_LOOKAHEAD if row.tiling.ragged else op.lookahead
    early = [op.weights(piece, row.tiling) for piece in pieces[:ahead]]

    def finish(values: Any, own: cl.Vector, whole: cl.Vector) -> None:
        weights = early
        for i, piece in enumerate(pieces):
            weights = weights + [op.weights(later, row.tiling) for later in pieces[i + ahead : i + ahead + 1]]
            row.store(piece, op.apply(values(i), weights[i](), own, whole))

    return finish


@cl.kernel(max_threads_per_block=512)
def in_registers(x: Any, out: Any, op: Any, layout: RowAxes, tiling: cl.Constant[RowTiling]) -> None:
    row = own_row((x, out), layout, tiling)
    pieces = row.pieces()
    held = row.load(pieces, op.padding)
    filled = _prepare_merge(tiling)
    own = op.summarize(pieces, held)
    whole = merge_row(op, own, filled, tiling)
    _start_writing(row, pieces, op)(lambda i: held[i], own, whole)


@cl.kernel(max_threads_per_block=512)
def in_shared_memory(x: Any, out: Any, op: Any, layout: RowAxes, tiling: cl.Constant[RowTiling]) -> None:
    """For wide rows. It leaves the registers to the weights, and holds 16-bit elements as they are."""
    row = own_row((x, out), layout, tiling)
    pieces, each = row.pieces(), tiling.pieces
    warps = cl.thread_count(0) * cl.thread_count(1) // WARP
    stash = cl.shared_array((warps, each, WARP, tiling.vector), x.dtype, dynamic=True, alignment=128)
    # A thread reads back only what it copied itself, so it needs no barrier.
    places = [stash.pointer((cl.warp_index(), i, cl.lane_index())) for i in cl.static_iter(range(each))]
    for piece, place in zip(pieces[:each], places, strict=True):
        if piece.exists:
            cl.copy_async_global_to_shared(place, row.source + piece.column, 16, cache_global=True)
        else:
            place.store(cl.Vector.fill(x.dtype(op.padding), tiling.vector))
    cl.copy_async_commit_group()
    ends = row.load(pieces[each:], op.padding)
    filled = _prepare_merge(tiling)
    cl.copy_async_wait_group(0)
    own = op.summarize(pieces, [place.load(count=tiling.vector) for place in places] + ends)
    finish = _start_writing(row, pieces, op)
    whole = merge_row(op, own, filled, tiling)
    finish(lambda i: places[i].load(count=tiling.vector) if i < each else ends[i - each], whole, whole)


def summarize_tiles(op: Any, row: Row, tiles: Any, tile: Any) -> cl.Vector:
    """The summary of this thread's pieces, in a row that is read `tile` vectors at a time."""
    own = cl.Vector(*op.empty)
    for at in range(tiles):
        pieces = row.pieces(at * tile)
        own = op.merge([own, op.summarize(pieces, row.load(pieces, op.padding))], 1)
    return own


@cl.kernel(max_threads_per_block=512)
def in_two_passes(x: Any, out: Any, op: Any, layout: RowAxes, tiling: cl.Constant[RowTiling]) -> None:
    """For rows that do not fit on chip."""
    row, filled = own_row((x, out), layout, tiling), _prepare_merge(tiling)
    blocks = cl.block_in_cluster_count(0) if tiling.scope == "cluster" else 1
    tile = blocks * cl.thread_count(0) * tiling.pieces
    tiles = cl.cdiv(layout.width // tiling.vector, tile)
    own = summarize_tiles(op, row, tiles, tile)
    whole = merge_row(op, own, filled, tiling)
    for at in range(tiles - 1, -1, -1):  # backwards, since the end of the row is likeliest to be in L2
        pieces = row.pieces(at * tile)
        held = row.load(pieces, op.padding)
        _start_writing(row, pieces, op)(lambda i, held=held: held[i], whole, whole)
