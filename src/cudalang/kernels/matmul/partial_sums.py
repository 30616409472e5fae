"""Adds the sums of a product's parts of K in a fixed order, and stores the result."""

from __future__ import annotations

from typing import Any

import cudalang as cl
from cudalang.kernels import operands
from cudalang.kernels.dependent_launches import allow_next_kernel, can_start_early, wait_for_previous_kernel
from cudalang.kernels.matmul.epilogue import bind_epilogue, sum_type

RUN = 4  # neighbouring sums of a row, which a thread adds and stores together
_THREADS = 128
_LOADS = 8  # that a thread has in flight


def create_partials(out: Any, parts: Any, stream: Any) -> Any:
    """Return a workspace with a matrix for each part. Its rows are padded to whole runs."""
    shape = parts, out.shape[0], cl.cdiv(out.shape[1], RUN) * RUN
    return cl.empty_like(out, shape, sum_type(out.dtype), stream=stream)


def has_whole_runs(out: Any) -> Any:
    return out.shape[1] % RUN == 0 and operands.has_aligned_rows(out, 1)


def store_run(sums: Any, out: Any, row: Any, column: Any, finish: Any, at_once: bool) -> None:
    """`finish` is a bound epilogue. The first column lies inside `out`, and with `at_once` all do."""
    if at_once:
        values = cl.Vector(*[finish(value, row, column + at) for at, value in enumerate(sums)])
        out.pointer((row, column)).store(values.astype(out.dtype), alignment=RUN * out.dtype.itemsize)
    else:
        for at, value in enumerate(sums):
            if column + at < out.shape[1]:
                out[row, column + at] = out.dtype(finish(value, row, column + at))


@cl.kernel(thread_count=_THREADS)
def _add(
    partials: Any,
    out: Any,
    team: int,
    epilogue_args: tuple[Any, ...],
    epilogue: cl.Constant[Any],
    at_once: cl.Constant[bool],
) -> None:
    """A team of lanes takes each run. Its size is a power of 2."""
    parts, runs = len(partials), partials.shape[2] // RUN
    member, place = divmod(cl.lane_index(), 32 // team)
    warp = cl.block_index(0) * (_THREADS // 32) + cl.warp_index()
    row, run = divmod(warp * (32 // team) + place, runs)
    total, is_inside = cl.Vector.fill(partials.dtype(0), RUN), row < len(out)
    allow_next_kernel()
    wait_for_previous_kernel()
    for first in cl.range(member, parts, _LOADS * team, unroll=1):
        places = [first + at * team for at in range(_LOADS)]
        for part in places:
            pointer = partials.pointer((part, row, run * RUN))
            total += pointer.load(count=RUN, alignment=16, mask=is_inside & (part < parts))
    for distance in (16, 8, 4, 2, 1):
        if distance * team >= 32:
            total += cl.shfl_xor_sync(total, distance)
    if is_inside and member == 0:
        finish = bind_epilogue(epilogue, epilogue_args)
        store_run(total, out, cl.int32(row), cl.int32(run * RUN), finish, at_once)


def add_partials(stream: Any, partials: Any, out: Any, epilogue: Any, epilogue_args: Any) -> None:
    team = min(1 << (cl.cdiv(len(partials), _LOADS) - 1).bit_length(), 32)
    blocks = cl.cdiv(len(out) * (partials.shape[2] // RUN) * team, _THREADS)
    arguments = partials, out, team, epilogue_args, epilogue, has_whole_runs(out)
    cl.launch(stream, blocks, None, _add, arguments, programmatic_dependent_launch=can_start_early(stream))
