"""Attention for few queries, on any GPU from Ampere on.

The queries that read one key head are the rows of a product. Each warp takes its own keys of a step, through
its own ring, so the warps meet only at a unit's end.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import cudalang as cl
from cudalang import pipeline
from cudalang.kernels.attention.problem import Scoring
from cudalang.kernels.decoding.merging import Partial, Results, Slots
from cudalang.kernels.decoding.work import ROWS, Work
from cudalang.kernels.dependent_launches import allow_next_kernel, wait_for_previous_kernel
from cudalang.layouts.shared_tiles import CHUNK
from cudalang.tile.device.softmax import LOWEST_PEAK

_RUN = 8  # elements in a chunk


@dataclass(frozen=True)
class Config:
    width: int  # dim, rounded up
    keys: int  # that a warp takes of a step
    warps: int
    stages: int

    @property
    def step(self) -> int:
        return self.keys * self.warps


@dataclass(frozen=True)
class Cache:
    """Keys and values of (batch or pages, key heads, rows, dim)."""

    k: Any
    v: Any
    table: Any  # None unless they are paged
    page_size: cl.FastDivisor

    def find(self, sequence: Any, key: Any, is_wanted: Any) -> tuple[Any, Any]:
        """A key's indices on the first and the third axis."""
        if self.table is None:
            return sequence, key
        rank, row = divmod(key, self.page_size)
        return self.table.pointer((sequence, rank)).load(mask=is_wanted), row


@cl.kernel(thread_count=lambda config: 32 * config.warps)
def decode(
    q: Any,
    cache: Cache,
    results: Results,
    slots: Slots,
    work: Work,
    scoring: Scoring,
    config: cl.Constant[Config],
) -> None:
    shape = config.warps, config.stages, 2, config.keys, config.width
    rings = cl.shared_array(shape, q.dtype, dynamic=True, alignment=128)
    # At a unit's end, each warp's sums take the place of its ring.
    memory = cl.bitcast(rings.pointer(), cl.pointer_dtype(cl.float32, "SHARED"))
    strides = rings.strides[0] // 2, config.width + 8, 1
    sums = cl.Array.from_parts(memory, (config.warps, ROWS, config.width), strides)
    of_warps = Slots(sums, cl.shared_array((config.warps, ROWS, 2), cl.float32, alignment=8))
    wait_for_previous_kernel()
    allow_next_kernel()  # after the wait, since the next reads the lengths
    block, warp = cl.int32(cl.block_index(0)), cl.warp_index()
    if cache.table is not None:  # which entries are needed is known only when the lengths have arrived
        row, line = divmod(
            block + cl.thread_index(0) * cl.block_count(0), cl.cdiv(max(cache.table.shape[1], 1), 32)
        )
        if row < len(cache.table) and cache.table.shape[1] > 0:
            cl.prefetch(cache.table.pointer((row, 32 * line)), level="L2")
    stretch, total = work.stretch()
    place, end = block * stretch, min((block + 1) * stretch, total)
    if place >= end:
        return
    sequence, start = work.sequence_at(place)
    while place < end:
        steps, (lowest, highest) = work.steps_of(sequence), work.keys_of(sequence)
        unit, skipped = divmod(place - start, steps)
        taken = min(steps - skipped, end - place)
        first = lowest + skipped * config.step
        keys = first + warp * config.keys, min(first + taken * config.step, highest)
        parts = _attend(q, cache, rings[warp], work, (sequence, unit), keys, scoring, results.factor, config)
        _keep(parts, of_warps, warp)
        cl.syncthreads()
        slot = -1 if taken == steps else work.slot(sequence, unit, block)
        _merge_warps(of_warps, results, slots, slot, work, (sequence, unit), config)
        cl.syncthreads()
        place += taken
        if place == start + steps * work.rows.per_sequence.value:
            sequence, start = sequence + 1, place


def _attend(
    q: Any,
    cache: Cache,
    ring: Any,
    work: Work,
    where: tuple[Any, Any],
    keys: tuple[Any, Any],
    scoring: Scoring,
    factor: Any,
    config: Config,
) -> Partial:
    """Take this warp's keys from `keys[0]` up to `keys[1]`. A thread has two rows of the result."""
    (sequence, unit), (first, end), (line, member) = where, keys, divmod(cl.lane_index(), 4)
    places = [work.rows.place(unit, line + 8 * half) for half in range(2)]
    key_head, last = cl.int32(unit) // work.rows.per_key_head, work.keys_of(sequence)[1] - 1

    def find(start: Any) -> tuple[Any, ...]:
        """Eight lanes copy each row."""
        own = [start + cl.lane_index() // 8 + at for at in range(0, config.keys, 4)]
        return tuple([(*cache.find(sequence, key, key < end), key < end) for key in own])

    for stage, rows in enumerate([find(first + at * config.step) for at in range(config.stages - 1)]):
        _start_copying(cache, ring[stage], key_head, rows)
    ahead = (config.stages - 1) * config.step
    found, queries = find(first + ahead), _queries(q, sequence, places, config.width)
    state, free = pipeline.State(config.stages), config.stages - 1
    sums = tuple([cl.Vector.fill(0.0, 4) for _ in range(config.width // 8)])
    peak, total = cl.Vector.fill(LOWEST_PEAK, 2), cl.Vector.fill(0.0, 2)

    def score(product: Any, half: int, key: Any) -> Any:
        head, query, _ = places[half]
        query = query if cache.table is None else last
        is_seen = key < end if cache.table is not None else work.band.shows(query, key, end)
        if scoring.function is None:
            value = product * cl.copysign(1.0, cl.float32(scoring.scale))
        else:
            value = scoring.function(
                product * scoring.scale, sequence, head, query, min(key, last), *scoring.arguments
            )
        return cl.where(is_seen, cl.float32(value), -math.inf)

    for start in cl.range(first, end, config.step, unroll=1):
        cl.syncwarp()  # every lane has read the free stage
        _start_copying(cache, ring[free], key_head, found)
        found = find(start + ahead + config.step)
        cl.copy_async_wait_group(config.stages - 1)
        cl.syncwarp()
        products = enumerate(_products(queries, ring[state.index, 0]))
        scores = cl.Vector(
            *[score(x, at // 2 % 2, start + at // 4 * 8 + 2 * member + at % 2) for at, x in products]
        )
        highest = cl.maximum(peak, cl.warp_reduce(_by_row(scores, "max"), "max", width=4))
        if cl.vote_any_sync((highest[0] > peak[0]) | (highest[1] > peak[1])):
            shrink = cl.exp2((peak - highest) * factor, flush_to_zero=True)
            sums, total, peak = tuple([each * _spread(shrink, 4) for each in sums]), total * shrink, highest
        weights = cl.exp2((scores - _spread(peak, len(scores))) * factor, flush_to_zero=True)
        total += _by_row(weights, "add")
        sums = _add_values(sums, weights.astype(q.dtype), ring[state.index, 1])
        state, free = state.advance(), state.index
    cl.copy_async_wait_group(0)
    cl.syncwarp()
    return Partial(sums, peak, cl.warp_reduce(total, width=4))


def _chunk(tile: Any, row: Any, chunk: Any) -> Any:
    """A swizzle puts a column of eight rows in eight different banks."""
    return tile.pointer((row, (chunk ^ row % 8) * _RUN))


def _start_copying(cache: Cache, tiles: Any, key_head: Any, rows: tuple[Any, ...]) -> None:
    """Keys that are not wanted become zeros, and are never read."""
    line, member = divmod(cl.lane_index(), 8)
    if cache.table is not None:
        are_known = [(page >= 0) & (page < len(cache.k)) for page, _, _ in rows]
        assert all(are_known), "paged_attention: 'page_table' names a page that 'keys' does not have"
    for kind, array in enumerate((cache.k, cache.v)):
        for at, (outer, row, is_wanted) in enumerate(rows):
            source = array.pointer((outer, key_head, row)) + member * _RUN
            for first in cl.static_iter(range(0, tiles.shape[2] // _RUN, 8)):
                is_absent = (not is_wanted) | ((first + member) * _RUN >= array.shape[3])
                target = _chunk(tiles[kind], 4 * at + line, member) + first * _RUN
                cl.copy_async_global_to_shared(
                    target, source + first * _RUN, CHUNK, ignore_source=is_absent, cache_global=True
                )
    cl.copy_async_commit_group()


def _queries(q: Any, sequence: Any, places: list[Any], width: int) -> tuple[Any, ...]:
    """Return operand A for each 16 columns."""
    own = 2 * (cl.lane_index() % 4)
    rows = [q.pointer((sequence, head, query)) + own for head, query, _ in places]

    def pairs(first: int) -> list[Any]:
        return [(row + first).load(count=2, alignment=4, mask=first < q.shape[3]) for row in rows]

    return tuple([cl.Vector(*pairs(first), *pairs(first + 8)) for first in range(0, width, 16)])


def _matrices(tile: Any, row: Any, chunk: Any, transpose: bool) -> tuple[Any, Any]:
    """Return two operands B."""
    registers = cl.load_matrix(_chunk(tile, row, chunk), shape="M8N8", count=4, transpose=transpose)
    elements = registers.reinterpret_as_vector(tile.dtype, 8)
    return elements[:4], elements[4:]


def _products(queries: tuple[Any, ...], keys: Any) -> Any:
    quarter, line = divmod(cl.lane_index(), 8)
    results: tuple[Any, ...] = ()
    for top in cl.static_iter(range(0, keys.shape[0], 8)):
        even = odd = cl.Vector.fill(0.0, 4)  # two chains, which hide each other's latency
        for at in cl.static_iter(range(0, len(queries), 2)):
            first, second = _matrices(keys, top + line, 2 * at + quarter, transpose=False)
            even, odd = cl.mma_sync(queries[at], first, even), cl.mma_sync(queries[at + 1], second, odd)
        results = (*results, even + odd)
    return cl.Vector(*results)


def _add_values(sums: tuple[Any, ...], weights: Any, values: Any) -> tuple[Any, ...]:
    half, line = divmod(cl.lane_index(), 16)
    for top in cl.static_iter(range(0, values.shape[0], 16)):
        pairs = [_matrices(values, top + line, at + half, transpose=True) for at in range(0, len(sums), 2)]
        left = weights[top // 2 : top // 2 + 8]
        sums = tuple([cl.mma_sync(left, pairs[at // 2][at % 2], each) for at, each in enumerate(sums)])
    return sums


def _by_row(values: Any, operation: str) -> Any:
    rows = [cl.Vector(values[first::4], values[first + 1 :: 4]) for first in (0, 2)]
    return cl.Vector(*[row.reduce(operation, reassociate=True) for row in rows])


def _spread(rows: Any, length: int) -> Any:
    return cl.Vector(*[rows[at // 2 % 2] for at in range(length)])


def _keep(parts: Partial, of_warps: Slots, warp: Any) -> None:
    line, member = divmod(cl.lane_index(), 4)
    for half in cl.static_iter(range(2)):
        for at, sums in enumerate(parts.sums):
            part = Partial(sums[2 * half : 2 * half + 2], parts.peak[half], parts.total[half])
            of_warps.store(warp, line + 8 * half, 8 * at + 2 * member, part)


def _merge_warps(
    of_warps: Slots, results: Results, slots: Slots, slot: Any, work: Work, where: Any, config: Config
) -> None:
    """Store a unit's result, or unless `slot` is negative this block's part of it."""
    (sequence, unit), runs = where, config.width // 4
    for index in range(cl.thread_index(0), work.rows.height * runs, cl.thread_count(0)):
        row, column = index // runs, index % runs * 4
        part = Partial.merged(
            [of_warps.load(at, row, column, 4) for at in range(config.warps)], results.factor
        )
        head, query, exists = work.rows.place(unit, row)
        if slot >= 0:
            slots.store(slot, row, column, part)
        elif exists:
            results.store((sequence, head, query), column, part)
