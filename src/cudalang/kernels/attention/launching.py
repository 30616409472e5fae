"""Chooses attention's kernels and their tiles, and launches them. Arrays are (batch, heads, rows, dim)."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import cudalang as cl
from cudalang.kernels.attention import backward, copies, corrections, hopper_backward, hopper_sums
from cudalang.kernels.attention.forward import attention_forward
from cudalang.kernels.attention.hopper import attention_kernel
from cudalang.kernels.attention.problem import (
    SLOT,
    SMALLEST_SCALE,
    Band,
    Scoring,
    Tiling,
    count_tiles,
    fill_slots,
)
from cudalang.kernels.attention.shares import KEYS, Config, plan_shares
from cudalang.kernels.attention.tiling import choose_config, plan_schedule
from cudalang.kernels.decoding import launching as decoding
from cudalang.kernels.decoding.kernel import Cache

_MANY_KEYS = 4096  # from which splitting them pays for more than 32 queries
_ROOMY = 163 * 1024
_WIDEST_FUSED = 128  # past it, the queries' gradient does not fit beside the keys'
# By width: the queries, keys and threads on Hopper, and on other GPUs. If there are two of those, the
# first needs the shared memory of an A100, and the second fits the 99 KiB that any has.
_FORWARD = {
    64: ((128, 128, 256), (128, 64, 128)),
    128: ((128, 128, 256), (128, 64, 128)),
    192: ((128, 64, 256), (64, 32, 128)),
    256: ((128, 64, 256), (64, 32, 128)),
}
_BY_KEYS = {
    64: ((128, 128, 256), (32, 128, 128)),
    128: ((64, 128, 256), (64, 128, 256), (32, 64, 128)),
    256: ((64, 64, 256), (16, 32, 128)),
}
_BY_QUERIES = {
    64: ((128, 128, 256), (128, 32, 256)),
    128: ((128, 64, 256), (64, 32, 128)),
    256: ((128, 32, 256), (32, 16, 128)),
}


@dataclass(frozen=True)
class Problem:
    stream: Any
    slots: Any  # None unless the sequences are packed
    band: Band
    scoring: Scoring
    is_plain: bool  # the band is causal or whole

    @property
    def is_on_hopper(self) -> bool:
        return bool(cl.get_compute_capability(self.stream) == (9, 0))

    def suits_hopper(self, q: Any) -> Any:
        """Whether the kernels that are written for Hopper alone can do it."""
        is_usual = self.is_plain and self.scoring.function is None and self.slots is None
        return is_usual and self.is_on_hopper and q.shape[3] <= 128

    def tiling(self, table: dict[int, Any], dim: Any) -> Tiling:
        on_hopper, chosen = self.is_on_hopper, None
        is_roomy = cl.device_properties(self.stream).max_shared_memory_per_block >= _ROOMY
        for width, choices in cl.static_iter(reversed(table.items())):
            if chosen is None or dim <= width:
                queries, keys, threads = choices[0 if on_hopper else 1 if is_roomy else -1]
                chosen = Tiling(width, queries, keys, threads, on_hopper)
        return chosen  # type: ignore[return-value]

    def launch(self, kernel: Any, x: Any, height: Any, *arguments: Any) -> None:
        """Run a block for each tile of `x`."""
        blocks = x.shape[0] * x.shape[1] * count_tiles(x, self.slots, height)
        cl.launch(self.stream, blocks, None, kernel, arguments)


def slots_of(starts: Any, tokens: Any, stream: Any) -> Any:
    slots = cl.empty_like(starts, (tokens // SLOT + len(starts) - 1, 3), stream=stream)
    cl.launch(stream, cl.cdiv(len(starts) - 1, 4), None, fill_slots, (starts, tokens, slots))
    return slots


def attend(q: Any, k: Any, v: Any, out: Any, lse: Any, problem: Problem) -> None:
    stream, scoring = problem.stream, problem.scoring
    if k.shape[2] == 0:
        copies.fill(out, 0.0, stream)
        if lse is not None:
            copies.fill(
                cl.Array.from_parts(lse.pointer(), (*lse.shape, 1), (*lse.strides, 1)), -math.inf, stream
            )
        return
    q, k, v = [copies.readable(x, stream) for x in (q, k, v)]
    target = copies.writable(out, stream)
    if problem.slots is None and _has_few_queries(q, k, problem):
        cache = Cache(k, v, None, cl.FastDivisor(1))
        decoding.attend(stream, q, cache, None, target, lse, problem.band, scoring)
    elif problem.suits_hopper(q):
        _attend_on_hopper(q, k, v, target, lse, problem)
    else:
        tiling, is_scaled_first = problem.tiling(_FORWARD, q.shape[3]), scoring.function is not None
        arrays = q, k, v, target, lse, problem.slots
        options = problem.band, scoring, tiling, is_scaled_first or scoring.scale < 2.0**-100
        problem.launch(attention_forward, q, tiling.queries, *arrays, *options)
    copies.deliver(target, out, stream)


def _has_few_queries(q: Any, k: Any, problem: Problem) -> Any:
    """A unit of 16 rows costs about half as much as a tile of 128, but it can use every multiprocessor."""
    (batch, heads, queries, _), keys = q.shape, k.shape[2]
    if queries > 32 and min(queries + problem.band.right, keys) < _MANY_KEYS:
        return False
    units, tiles = decoding.count_units(q.shape, k.shape[1]), batch * heads * cl.cdiv(queries, SLOT)
    multiprocessors = cl.device_properties(problem.stream).multiprocessor_count
    return units <= max(tiles, multiprocessors // 2) and units * keys <= 2**35


def _attend_on_hopper(q: Any, k: Any, v: Any, out: Any, lse: Any, problem: Problem) -> None:
    multiprocessors, scale = cl.device_properties(problem.stream).multiprocessor_count, problem.scoring.scale
    config = choose_config(q.shape, multiprocessors, problem.band.right == 0, scale < 0)
    schedule = plan_schedule(q.shape, k.shape[1], multiprocessors, config)
    arguments = q, k, v, out, lse, max(abs(scale), SMALLEST_SCALE) * math.log2(math.e), schedule, config
    blocks = schedule.blocks.value
    cl.launch(problem.stream, blocks, None, attention_kernel, arguments, programmatic_dependent_launch=True)


def differentiate(
    inputs: tuple[Any, ...],
    lses: tuple[Any, Any],
    gradients: tuple[Any, ...],
    problem: Problem,
    is_ordered: Any,
) -> None:
    """The arguments are those of `attention_gradients`, and no array is empty."""
    stream, slots, (dq, dk, dv) = problem.stream, problem.slots, gradients
    q, k, v, out, d_out = [copies.readable(x, stream) for x in inputs]
    tiling = problem.tiling(_BY_KEYS, q.shape[3])
    rows = q.shape[0] * count_tiles(q, slots, SLOT) * SLOT
    summaries = cl.empty_like(
        q, (q.shape[1], backward.count_summaries(problem.scoring), rows), cl.float32, stream=stream
    )
    shared, options = (q, k, v, d_out, summaries), (slots, problem.band, problem.scoring)
    is_modified = problem.scoring.function is not None

    def through_keys(dq_sums: Any) -> None:
        given = out, d_out, *lses, summaries, dq_sums, None, slots, tiling.width, is_modified
        problem.launch(backward.summarize_rows, q, backward.ROWS, *given)
        if is_modified:
            small = Tiling(tiling.width, corrections.QUERIES, corrections.KEYS, corrections.THREADS, False)
            problem.launch(corrections.correct_logs, q, small.queries, q, k, summaries, *options, small)
        problem.launch(backward.key_gradients, k, tiling.keys, *shared, dq_sums, dk, dv, *options, tiling)

    if problem.suits_hopper(q) and not is_ordered:
        _differentiate_on_hopper((q, k, v, out, d_out), lses, summaries, gradients, problem)
    elif is_ordered or tiling.width > _WIDEST_FUSED:
        through_keys(None)
        other = problem.tiling(_BY_QUERIES, q.shape[3])
        problem.launch(backward.query_gradients, q, other.queries, *shared, dq, *options, other)
    else:
        through_keys(dq_sums := cl.empty_like(q, (q.shape[1], rows, q.shape[3]), cl.float32, stream=stream))
        scale = problem.scoring.scale
        problem.launch(backward.round_query_sums, dq, backward.ROWS, dq_sums, dq, slots, scale, tiling.width)


def _differentiate_on_hopper(
    inputs: tuple[Any, ...],
    lses: tuple[Any, Any],
    summaries: Any,
    gradients: tuple[Any, ...],
    problem: Problem,
) -> None:
    (q, k, v, out, d_out), (dq, dk, dv) = inputs, gradients
    stream, scale = problem.stream, problem.scoring.scale
    config = Config(64 if q.shape[3] <= 64 else 128, problem.band.right == 0)
    multiprocessors = cl.device_properties(stream).multiprocessor_count
    shares = plan_shares(q.shape, k.shape, multiprocessors, config)
    rows, split = summaries.shape[2], shares.split_tiles
    dq_sums = cl.empty_like(q, (q.shape[1], rows, config.dim), cl.float32, stream=stream)
    parts = cl.empty_like(
        q, (max(split * shares.parts.value, 1), 2, KEYS, config.dim), cl.float32, stream=stream
    )
    tickets = cl.empty_like(q, (1,), cl.int32, stream=stream)
    given = out, d_out, *lses, summaries, dq_sums, tickets, None, config.dim, False
    problem.launch(backward.summarize_rows, q, backward.ROWS, *given)
    arguments = q, k, v, d_out, summaries, dq_sums, dk, dv, parts, tickets, scale, shares, config
    blocks, early = min(shares.count, multiprocessors), {"programmatic_dependent_launch": True}
    cl.launch(stream, blocks, None, hopper_backward.gradients, arguments, **early)
    blocks = q.shape[1] * rows * config.dim // hopper_sums.BLOCK_SUMS
    cl.launch(stream, blocks, None, hopper_sums.round_patches, (dq_sums, dq, scale, config.dim))
    if split > 0:
        blocks = split, KEYS // hopper_sums.ROWS
        cl.launch(stream, blocks, None, hopper_sums.add_parts, (parts, dk, dv, shares, config.dim))
