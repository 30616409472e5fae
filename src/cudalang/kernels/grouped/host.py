"""`grouped_matmul` and its gradients: they check the operands, lay them out, and choose the tiles."""

from __future__ import annotations

from typing import Any

import cudalang as cl
from cudalang.kernels import operands
from cudalang.kernels.grouped import kernels, repeats
from cudalang.kernels.grouped.kernels import ROWS
from cudalang.kernels.matmul import batches
from cudalang.kernels.matmul.checks import MAX_EXTENT, check_factors, product_result
from cudalang.kernels.matmul.launching import fill_with_empty_sums
from cudalang.kernels.matmul.repacking import readable, with_aligned_rows
from cudalang.kernels.matmul.tile_plan import TilePlan, launch_persistent
from cudalang.kernels.routing import library_function
from cudalang.layouts.mma import HALVES

# By a tile's columns, the relative time of a wave of tiles on Hopper.
_WAVE_TIMES = {256: 256, 192: 204, 128: 150, 64: 122}
_RING_BYTES = 224 * 1024
_MAX_STAGES = 6
_LONG_GROUP = 2048  # rows, from which a fourth stage is a better use of shared memory than staged stores
_PORTABLE_PLAN = TilePlan(ROWS, 128, stages=3, specialized=False, staged=False)


@library_function
def grouped_matmul(
    a: Any, b: Any, ends: Any, *, rows: Any = None, out: Any = None, stream: Any = None
) -> Any:
    """`a[start:end] @ b[group]` for each group of rows, in bfloat16 or float16, summed in float32.

    `b` is (groups, K, N), and `ends` is an int32 array that says where each group's rows end. The result's
    rows after the last end are zero. With `rows`, an array of indices, `a` stands for `a[rows]`.
    """
    operands.check("grouped_matmul", "a", a, HALVES, ndim=2)
    operands.check("grouped_matmul", "b", b, HALVES, ndim=3)
    operands.check("grouped_matmul", "ends", ends, [cl.int32], ndim=1)
    check_factors("grouped_matmul", stream, a=a, b=b)
    if rows is not None:
        operands.check("grouped_matmul", "rows", rows, [cl.int32, cl.int64], ndim=1)
        if len(rows) > MAX_EXTENT:
            raise cl.InvalidValueError(f"grouped_matmul: 'rows' may have {MAX_EXTENT:,} elements at most")
    if a.shape[1] != b.shape[1]:
        raise cl.InvalidValueError(f"grouped_matmul: shapes {a.shape} and {b.shape} cannot be multiplied")
    if len(ends) != len(b):
        raise cl.InvalidValueError(f"grouped_matmul: 'b' has {len(b)} groups, but 'ends' has {len(ends)}")
    m, n = len(a if rows is None else rows), b.shape[2]
    inputs = {"a": a, "b": b, "ends": ends} | ({} if rows is None else {"rows": rows})
    out = product_result("grouped_matmul", out, (m, n), stream, a, **inputs)
    most_strips = m // ROWS + len(b) + 1
    strips, count = (cl.empty_like(a, shape, cl.int32, stream=stream) for shape in ((most_strips, 4), 1))
    cl.launch(stream, 1, None, kernels.list_strips, (ends, m, strips, count))
    if m == 0 or n == 0:
        return out
    if operands.is_empty(a) or len(b) == 0:
        fill_with_empty_sums(stream, out)
        return out
    a, (b, k_major) = with_aligned_rows(a, stream), readable(b, 0, stream)
    # The host cannot see the groups' sizes. On average, each leaves half a strip empty.
    plan = _choose_plan(cl.cdiv(m, ROWS) + min(len(b), m) // 2, n, operands.has_aligned_rows(out, 1), stream)
    arguments = (a, rows, batches.swapped(b) if k_major else b, strips, count, out, k_major, plan)
    launch_persistent(stream, most_strips * cl.cdiv(n, plan.columns), kernels.grouped_gemm, arguments)
    return out


def _choose_plan(strips: Any, n: Any, staged: Any, stream: Any) -> TilePlan:
    if cl.get_compute_capability(stream) != (9, 0):
        return _PORTABLE_PLAN
    multiprocessors = cl.device_properties(stream).multiprocessor_count
    estimates = [  # whose low bits are the columns
        cl.cdiv(strips * cl.cdiv(n, columns), multiprocessors) * time * 512 + columns
        for columns, time in _WAVE_TIMES.items()
    ]
    columns = min(estimates) % 512
    room = _RING_BYTES - (2 * ROWS * columns if staged else 0)
    stages = min(room // (2 * kernels.DEPTH * (ROWS + columns)), _MAX_STAGES)
    return TilePlan(ROWS, columns, stages, specialized=True, staged=staged)


@cl.host_entry
def grouped_outer(a: Any, b: Any, ends: Any) -> Any:
    """Return `a[start:end].T @ b[start:end]` for each group."""
    m, n = a.shape[1], b.shape[1]
    out = cl.empty_like(a, (len(ends), m, n))
    if operands.is_empty(out):
        return out
    if len(a) == 0:
        fill_with_empty_sums(None, out)
        return out
    strips = len(ends) * cl.cdiv(m, ROWS)
    staged = len(a) < _LONG_GROUP * len(ends) and operands.has_aligned_rows(out, 2)
    plan = _choose_plan(strips, n, staged, None)
    arguments = (with_aligned_rows(a, None), with_aligned_rows(b, None), ends, out, plan)
    launch_persistent(None, strips * cl.cdiv(n, plan.columns), kernels.outer_gemm, arguments)
    return out


@cl.host_entry
def gathered_rows(a: Any, rows: Any) -> Any:
    """Return `a[rows]`, with zeros for the rows that lie outside `a`."""
    out = cl.empty_like(a, (len(rows), a.shape[1]))
    blocks = cl.cdiv(len(rows), kernels.GATHERED[0]) * cl.cdiv(a.shape[1], kernels.GATHERED[1])
    if blocks:
        cl.launch(None, blocks, None, kernels.gather_rows, (a, rows, out))
    return out


@cl.host_entry
def summed_rows(parts: Any, rows: Any, like: Any) -> Any:
    """Return the gradient of `like`, given that of `like[rows]`."""
    out = cl.empty_like(like)
    if not operands.is_empty(out):
        counts, places = (
            cl.empty_like(like, shape, cl.int32) for shape in (len(out), (len(out), repeats.LISTED))
        )
        cl.launch(None, cl.cdiv(len(out), repeats.THREADS), None, repeats.clear, (counts,))
        if len(rows) > 0:
            cl.launch(
                None, cl.cdiv(len(rows), repeats.THREADS), None, repeats.note_places, (rows, counts, places)
            )
        cl.launch(None, len(out), None, repeats.add_in_order, (parts, rows, counts, places, out))
    return out
