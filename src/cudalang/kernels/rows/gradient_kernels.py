"""Kernels for the gradients of softmax and the norms.

The blocks are persistent, and the threads that share a row are a team. Each block leaves one partial sum of
the weight's gradient and one of the bias's, and `add_partials` adds those in a fixed order. The arrays are
`x`, the incoming gradient and the result.
"""

from __future__ import annotations

import dataclasses
from typing import Any

import cudalang as cl
from cudalang.kernels.dependent_launches import allow_next_kernel, wait_for_previous_kernel
from cudalang.kernels.rows.dealing import WARP, Piece, Row, RowAxes, RowTiling, row_at, start_loading_columns
from cudalang.kernels.rows.gradients import MAX_TERMS, MAX_TURNS

MAX_WARPS = 16  # in a block; so a thread has 128 registers
SPARE_VECTORS = 6  # of shared memory for each team, where the ends of ragged rows are added up
ADDERS = 8  # threads that share a column in `add_partials`
ADDER_LOADS = 17  # that each has in flight: all of them, with up to 136 partials


def _team_adder(tiling: RowTiling) -> Any:
    """Return a function that adds up a Vector over a team."""
    # Steps alternate between two sets of slots, so one barrier for each sum is enough.
    slots = cl.shared_array((2, MAX_TURNS, MAX_WARPS, MAX_TERMS), cl.float32, alignment=16)

    def add(own: cl.Vector, step: Any, turn: int) -> cl.Vector:
        sums = cl.Vector(*[cl.warp_reduce(each, width=tiling.lanes) for each in own])
        if tiling.scope == "warp":
            cl.barrier_sync_warp()  # or the compiler keeps the whole row in registers for the next pass
            return sums
        team, warps, other = cl.thread_index(1), cl.thread_count(0) // WARP, cl.lane_index() % MAX_WARPS
        if cl.lane_index() == 0:
            slots.pointer((step % 2, turn, cl.warp_index())).store(sums)
        cl.barrier_sync_block(cl.thread_count(0), 1 + team)
        theirs = slots.pointer((step % 2, turn, team * warps + other))
        parts = cl.Vector(theirs.load(count=len(own), mask=other < warps, fill=0.0))
        return cl.Vector(*[cl.warp_reduce(each, width=MAX_WARPS) for each in parts])

    return add


def _if(piece: Piece, condition: Any) -> Piece:
    return dataclasses.replace(piece, exists=piece.exists & condition)


def _keep_weights(weight: Any, pieces: Any, tiling: RowTiling) -> Any:
    """Keep this thread's weights on chip, and return a function that multiplies its piece `i` by them."""
    if weight is None:
        return lambda i, grad: grad
    each, warps = tiling.pieces, cl.thread_count(0) * cl.thread_count(1) // WARP
    kept = cl.shared_array((warps, each, WARP, tiling.vector), weight.dtype, dynamic=True, alignment=128)
    places = [kept.pointer((cl.warp_index(), i, cl.lane_index())) for i in cl.static_iter(range(each))]
    loading = [start_loading_columns(weight, piece, tiling, 1.0) for piece in pieces]
    for place, loaded in zip(places, loading[:each], strict=True):
        place.store(loaded())
    return lambda i, grad: (
        grad * cl.float32(places[i].load(count=tiling.vector) if i < each else loading[i]())
    )


@cl.kernel(max_threads_per_block=MAX_WARPS * WARP, min_blocks_per_sm=1)
def staged_gradients(
    arrays: Any,
    partials: Any,
    op: Any,
    layout: RowAxes,
    tiling: cl.Constant[RowTiling],
    stages: cl.Constant[int],
) -> None:
    """Reads each row once. A thread copies its own pieces to shared memory, `stages` rows ahead.

    A block's rows must all start equally far from a multiple of 16 bytes. Then a thread has the same columns
    in each, and sums their gradients in registers.
    """
    allow_next_kernel()
    each, vector, teams, blocks = tiling.pieces, tiling.vector, cl.thread_count(1), cl.block_count(0)
    per_stage, warps = each * 2 * WARP * vector, cl.thread_count(0) * teams // WARP
    length = warps * stages * per_stage + teams * SPARE_VECTORS * vector * tiling.ragged
    stash = cl.shared_array(length, arrays[0].dtype, dynamic=True, alignment=128)
    own_stash = stash.pointer(cl.warp_index() * stages * per_stage + cl.lane_index() * vector)
    first, add_over_team = row_at(cl.int64(cl.block_index(0)), arrays, layout, tiling), _team_adder(tiling)
    pieces, numbers = first.pieces(), tuple(range(len(first.pieces())))

    def row_of(step: Any) -> Row:
        return row_at(
            first.index + (cl.int64(step) * teams + cl.thread_index(1)) * blocks, arrays, layout, tiling
        )

    def place(step: Any, i: int, array: int) -> Any:
        return own_stash + (step % stages * per_stage + (2 * i + array) * WARP * vector)

    def fetch(step: Any, i: int) -> None:
        row = row_of(step)
        is_outside = not (pieces[i].exists & (row.index < layout.rows))
        for array in (0, 1):
            source = row.starts[array] + pieces[i].column
            cl.copy_async_global_to_shared(
                place(step, i, array), source, 16, ignore_source=is_outside, cache_global=True
            )

    def load_ends(step: Any) -> Any:
        row = row_of(step)
        ends = [_if(piece, row.index < layout.rows) for piece in pieces[each:]]
        return tuple(zip(row.load(ends), row.load(ends, array=1), strict=True))

    def run_step(step: Any, ends: Any, sums: Any) -> Any:
        def held(i: int) -> Any:
            if i >= each:
                return [cl.float32(values) for values in ends[i - each]]
            return [cl.float32(place(step, i, array).load(count=vector, alignment=16)) for array in (0, 1)]

        def total(terms: Any, turn: int) -> Any:
            parts = [terms(pieces[i], held(i)[0], times_weight(i, held(i)[1])) for i in numbers]
            return add_over_team(sum(parts[1:], parts[0]), step, turn)

        row, summary = row_of(step), op.summarize(total)
        updated: tuple[Any, ...] = ()
        for i in numbers:
            own = sums[i]
            if pieces[i].exists & (row.index < layout.rows):
                x, grad = held(i)
                result, shares = op.apply(x, grad, times_weight(i, grad), summary)
                row.store(dataclasses.replace(pieces[i], exists=True), result)
                own = tuple([old + share for old, share in zip(own, shares, strict=True)])
            updated = (*updated, own)
            if stages == 1 and i < each:  # nothing else is on its way
                fetch(step + 1, i)
        if stages > 1:
            for i in numbers[:each]:
                fetch(step + stages, i)
        cl.copy_async_commit_group()
        return updated

    for step in cl.static_iter(range(stages)):
        for i in numbers[:each]:
            fetch(step, i)
        cl.copy_async_commit_group()
    ends, times_weight = load_ends(0), _keep_weights(op.weight, pieces, tiling)
    sums = tuple([(cl.Vector.fill(cl.float32(0), piece.length),) * len(partials) for piece in pieces])
    # All teams take the same steps: compute-sanitizer sees races between warps that pass unequal barriers.
    for step in cl.range(cl.int32(cl.cdiv(cl.cdiv(layout.rows - first.index, blocks), teams)), unroll=1):
        current, ends = (ends, load_ends(step + 1)) if stages > 1 else (load_ends(step), ends)
        cl.copy_async_wait_group(stages - 1)
        sums = run_step(step, current, sums)
    cl.copy_async_wait_group(0)
    for at, partial in enumerate(partials):
        _add_over_teams([own[at] for own in sums], first, stash, partial)


def _add_over_teams(sums: Any, row: Row, stash: Any, partial: Any) -> None:
    vector, teams, threads = row.tiling.vector, cl.thread_count(1), cl.thread_count(0)
    shift = -row.head() % vector if row.tiling.ragged else 0  # so that the vectors are aligned
    pitch = cl.cdiv(row.width + shift, vector) * vector
    table = cl.reinterpret_pointer_as_array(stash.pointer(), cl.float32, (teams, pitch))
    cl.syncthreads()
    for piece, values in zip(row.pieces(), sums, strict=True):
        piece.store(table.pointer((cl.thread_index(1), shift)), 1, values)
    cl.syncthreads()
    for column in range(cl.thread_index(1) * threads + cl.thread_index(0), row.width, teams * threads):
        total = cl.float32(0)
        for team in range(teams):
            total += table[team, shift + column]
        partial[cl.block_index(0), column] = total


@cl.kernel(max_threads_per_block=MAX_WARPS * WARP)
def streamed_gradients(
    arrays: Any, partials: Any, op: Any, layout: RowAxes, tiling: cl.Constant[RowTiling]
) -> None:
    """For any width, strides and GPU. A block reads its row in each pass, and sums in global memory."""
    allow_next_kernel()
    add_over_team, tile = _team_adder(tiling), cl.thread_count(0) * tiling.pieces
    tiles = max(cl.cdiv(layout.width // tiling.vector, tile), 1)

    def load(row: Row, at: Any) -> Any:
        pieces = row.pieces(at * tile)
        loading = [start_loading_columns(op.weight, piece, tiling, 1.0) for piece in pieces]
        return [
            (piece, cl.float32(x), cl.float32(grad), cl.float32(grad) * cl.float32(weight()))
            for piece, x, grad, weight in zip(
                pieces, row.load(pieces), row.load(pieces, array=1), loading, strict=True
            )
        ]

    def run_step(step: Any, row: Row) -> None:
        def total(terms: Any, turn: int) -> Any:
            def of_tile(at: Any) -> Any:
                parts = [terms(piece, x, scaled) for piece, x, _, scaled in load(row, at)]
                return sum(parts[1:], parts[0])

            own = of_tile(0)
            for at in range(1, tiles):
                own += of_tile(at)
            return add_over_team(own, step, turn)

        summary = op.summarize(total)
        for at in range(tiles - 1, -1, -1):  # backwards, since the end of the row is likeliest to be cached
            for piece, x, grad, scaled in load(row, at):
                result, shares = op.apply(x, grad, scaled, summary)
                row.store(piece, result)
                for partial, share in zip(partials, shares, strict=True):
                    if piece.exists:
                        place = partial.pointer((cl.block_index(0), piece.column))
                        alignment = 4 if tiling.ragged or piece.length == 1 else 16
                        old = place.load(count=piece.length, alignment=alignment, mask=step > 0, fill=0.0)
                        place.store(share + old, alignment=alignment)

    for step in range(cl.cdiv(layout.rows - cl.block_index(0), cl.block_count(0))):
        run_step(step, row_at(step * cl.block_count(0) + cl.block_index(0), arrays, layout, tiling))


@cl.kernel(thread_count=(WARP, ADDERS))
def add_partials(partials: Any, results: Any, count: int) -> None:
    """Each result gets the sum of the first `count` rows of its partials."""
    table = cl.shared_array((ADDERS, WARP), cl.float32)
    lane, adder = cl.thread_index(0), cl.thread_index(1)
    column = cl.block_index(0) * WARP + lane
    wait_for_previous_kernel()
    for at, (partial, result) in enumerate(zip(partials, results, strict=True)):
        if cl.block_index(1) == at:
            total, inside = cl.float32(0), column < len(result)
            for top in cl.range(adder, count, ADDERS * ADDER_LOADS, unroll=1):
                rows = [top + i * ADDERS for i in cl.static_iter(range(ADDER_LOADS))]
                total += sum(
                    [partial.pointer((row, column)).load(mask=inside & (row < count)) for row in rows]
                )
            table[adder, lane] = total
            cl.syncthreads()
            if inside and adder == 0:
                result[column] = sum([table[i, lane] for i in cl.static_iter(range(ADDERS))])
