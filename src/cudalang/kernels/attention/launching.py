"""Chooses attention's kernels and their tiles, and launches them. Arrays are (batch, heads, rows, dim)."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import cudalang as cl
from cudalang.kernels import operands
from cudalang.kernels.attention import backward
from cudalang.kernels.attention.forward import attention_forward
from cudalang.kernels.attention.hopper import attention_kernel
from cudalang.kernels.attention.problem import SLOT, Band, Scoring, Tiling, count_tiles, fill_slots
from cudalang.kernels.attention.tiling import choose_config, plan_schedule

_SMALLEST_SCALE = 2.0**-149  # as good as zero, but keeps a hidden key's score at minus infinity
_WIDEST_FUSED = 128  # past it, the queries' gradient does not fit beside the keys'
# By width: the queries, keys and threads on Hopper, and those that fit the 99 KiB of any other GPU.
_FORWARD = {
    64: ((128, 128, 256), (128, 64, 256)),
    128: ((128, 128, 256), (128, 64, 256)),
    192: ((128, 64, 256), (64, 32, 128)),
    256: ((128, 64, 256), (64, 32, 128)),
}
_BY_KEYS = {
    64: ((128, 128, 256), (32, 128, 256)),
    128: ((64, 128, 256), (32, 64, 128)),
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

    @property
    def is_on_hopper(self) -> bool:
        return bool(cl.get_compute_capability(self.stream) == (9, 0))

    def tiling(self, table: dict[int, Any], dim: Any) -> Tiling:
        on_hopper, chosen = self.is_on_hopper, None
        for width, choices in cl.static_iter(reversed(table.items())):
            if chosen is None or dim <= width:
                queries, keys, threads = choices[not on_hopper]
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


def attend(q: Any, k: Any, v: Any, out: Any, lse: Any, problem: Problem, is_plain: bool) -> None:
    """`is_plain` says that the band is causal or whole."""
    stream, scoring = problem.stream, problem.scoring
    if k.shape[2] == 0:
        fill(out, 0.0, stream)
        if lse is not None:
            fill(cl.Array.from_parts(lse.pointer(), (*lse.shape, 1), (*lse.strides, 1)), -math.inf, stream)
        return
    q, k, v = [_readable(x, stream) for x in (q, k, v)]
    is_direct = _suits_tma(out)
    target = out if is_direct else cl.empty_like(out, stream=stream)
    is_usual = is_plain and scoring.function is None and problem.slots is None and problem.is_on_hopper
    if is_usual and q.shape[3] <= 128:
        _attend_on_hopper(q, k, v, target, lse, problem)
    else:
        tiling, is_scaled_first = problem.tiling(_FORWARD, q.shape[3]), scoring.function is not None
        arrays = q, k, v, target, lse, problem.slots
        options = problem.band, scoring, tiling, is_scaled_first or scoring.scale < 2.0**-100
        problem.launch(attention_forward, q, tiling.queries, *arrays, *options)
    if not is_direct:
        _copy(target, out, stream)


def _attend_on_hopper(q: Any, k: Any, v: Any, out: Any, lse: Any, problem: Problem) -> None:
    multiprocessors, scale = cl.device_properties(problem.stream).multiprocessor_count, problem.scoring.scale
    config = choose_config(q.shape, multiprocessors, problem.band.right == 0, scale < 0)
    schedule = plan_schedule(q.shape, k.shape[1], multiprocessors, config)
    arguments = q, k, v, out, lse, max(abs(scale), _SMALLEST_SCALE) * math.log2(math.e), schedule, config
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
    q, k, v, out, d_out = [_readable(x, stream) for x in inputs]
    tiling = problem.tiling(_BY_KEYS, q.shape[3])
    rows = q.shape[0] * count_tiles(q, slots, SLOT) * SLOT
    summaries = cl.empty_like(q, (q.shape[1], 2, rows), cl.float32, stream=stream)
    shared, options = (q, k, v, d_out, summaries), (slots, problem.band, problem.scoring)
    is_modified = problem.scoring.function is not None

    def through_keys(dq_sums: Any) -> None:
        given = out, d_out, *lses, summaries, dq_sums, slots, tiling.width, is_modified
        problem.launch(backward.summarize_rows, q, backward.ROWS, *given)
        problem.launch(backward.key_gradients, k, tiling.keys, *shared, dq_sums, dk, dv, *options, tiling)

    if is_ordered or tiling.width > _WIDEST_FUSED:
        through_keys(None)
        other = problem.tiling(_BY_QUERIES, q.shape[3])
        problem.launch(backward.query_gradients, q, other.queries, *shared, dq, *options, other)
    else:
        through_keys(dq_sums := cl.empty_like(q, (q.shape[1], rows, q.shape[3]), cl.float32, stream=stream))
        scale = problem.scoring.scale
        problem.launch(backward.round_query_sums, dq, backward.ROWS, dq_sums, dq, slots, scale, tiling.width)


def _suits_tma(array: Any) -> Any:
    """Broadcast axes do, and the stride of an axis of length 1 is never used."""
    granule = operands.ALIGNMENT // array.dtype.itemsize
    axes = zip(array.shape[:3], array.strides[:3], strict=True)
    fit = [(size <= 1) | ((stride >= 0) & (stride % granule == 0)) for size, stride in axes]
    return all([array.strides[3] == 1, operands.address_of(array) % operands.ALIGNMENT == 0, *fit])


def _readable(x: Any, stream: Any) -> Any:
    return x if _suits_tma(x) else _copy(x, cl.empty_like(x, stream=stream), stream)


def fill(array: Any, value: float, stream: Any) -> None:
    _copy(value, array, stream)


def _copy(source: Any, destination: Any, stream: Any) -> Any:
    """Return the destination. The source is an array or a number."""
    blocks = cl.cdiv(math.prod(destination.shape[:3]), 8)
    cl.launch(stream, blocks, (32, 8), _copy_rows, (source, destination))
    return destination


@cl.kernel
def _copy_rows(source: Any, destination: Any) -> None:
    batches, heads, length, dim = destination.shape
    index, row = divmod(cl.block_index(0) * cl.thread_count(1) + cl.thread_index(1), length)
    batch, head = divmod(index, heads)
    if batch < batches:
        for column in range(cl.thread_index(0), dim, cl.thread_count(0)):
            at = batch, head, row, column
            destination[at] = source[at] if isinstance(source, cl.Array) else source
