"""`scaled_matmul` and its gradients: they check the operands, lay them out, and choose the tiles."""

from __future__ import annotations

from typing import Any

import cudalang as cl
from cudalang.kernels import operands
from cudalang.kernels.matmul.checks import check_factors, product_result
from cudalang.kernels.matmul.column_sums import sum_columns
from cudalang.kernels.matmul.launching import fill_with_empty_sums
from cudalang.kernels.matmul.repacking import with_aligned_rows
from cudalang.kernels.matmul.tile_plan import TilePlan, launch_persistent
from cudalang.kernels.routing import library_function
from cudalang.kernels.scaled import kernels
from cudalang.kernels.scaled.kernels import BLOCK, FEWEST_SCALES
from cudalang.layouts.mma import FP8, HALVES

# By a tile's rows, the relative time of a wave of tiles on Hopper. More warpgroups hide the scaling better.
_WAVE_TIMES = {192: 192, 128: 140, 64: 100}
_STAGES = 4
_PORTABLE_PLAN = TilePlan(128, BLOCK, stages=2, specialized=False, staged=False)


@library_function
def scaled_matmul(
    a: Any, b: Any, a_scales: Any, b_scales: Any, *, out: Any = None, stream: Any = None
) -> Any:
    """`a @ b` for fp8 matrices, with a float32 scale for each 1 × 128 of `a` and each 128 × 128 of `b`.

    The scales have shapes (M, K / 128) and (K / 128, N / 128), rounded up.
    The result is bfloat16; `out` may be of either 16-bit type or float32.
    """
    operands.check("scaled_matmul", "a", a, FP8, ndim=2)
    operands.check("scaled_matmul", "b", b, FP8, ndim=2)
    check_factors("scaled_matmul", stream, a=a, b=b)
    (m, k), n = a.shape, b.shape[1]
    if k != len(b):
        raise cl.InvalidValueError(f"scaled_matmul: shapes {a.shape} and {b.shape} cannot be multiplied")
    _check_scales("a_scales", a_scales, (m, cl.cdiv(k, BLOCK)))
    _check_scales("b_scales", b_scales, (cl.cdiv(k, BLOCK), cl.cdiv(n, BLOCK)))
    inputs = {"a": a, "b": b, "a_scales": a_scales, "b_scales": b_scales}
    out = product_result("scaled_matmul", out, (m, n), stream, a, **inputs)
    if m == 0 or n == 0:
        return out
    if k == 0:
        fill_with_empty_sums(stream, out)
        return out
    factors = with_aligned_rows(a, stream), with_aligned_rows(b.permute(), stream)
    scales, plan = _aligned_scales((a_scales.permute(), b_scales), stream), _choose_plan(out, stream)
    tiles = cl.cdiv(m, plan.rows) * cl.cdiv(n, BLOCK)
    launch_persistent(stream, tiles, kernels.scaled_gemm, (*factors, *scales, out, plan))
    return out


def _check_scales(name: str, scales: Any, shape: tuple[Any, Any]) -> None:
    operands.check("scaled_matmul", name, scales, [cl.float32], ndim=2)
    if scales.shape != shape:
        raise cl.InvalidValueError(f"scaled_matmul: '{name}' must have shape {shape}, not {scales.shape}")


def _aligned_scales(scales: tuple[Any, Any], stream: Any) -> tuple[Any, ...]:
    """Return the scales, or copies that TMA can load. Loads by cp.async would cost a tenth of the speed."""
    if operands.has_aligned_rows(scales[0], 1) and operands.has_aligned_rows(scales[1], 1):
        return scales
    steps, widths = len(scales[0]), [each.shape[1] for each in scales]
    copies = tuple(
        cl.empty_like(scales[0], (steps, width + -width % FEWEST_SCALES), stream=stream)[:, :width]
        for width in widths
    )
    cl.launch(stream, steps * cl.cdiv(max(widths), 256), None, kernels.copy_scales, (scales, copies))
    return copies


def _choose_plan(out: Any, stream: Any) -> TilePlan:
    if cl.get_compute_capability(stream) != (9, 0):
        return _PORTABLE_PLAN
    columns, multiprocessors = cl.cdiv(out.shape[1], BLOCK), cl.device_properties(stream).multiprocessor_count
    estimates = [  # whose low bits are the rows
        cl.cdiv(cl.cdiv(len(out), rows) * columns, multiprocessors) * time * 256 + rows
        for rows, time in _WAVE_TIMES.items()
    ]
    staged = out.dtype in HALVES and operands.has_aligned_rows(out, 1)
    return TilePlan(min(estimates) % 256, BLOCK, _STAGES, specialized=True, staged=staged)


@cl.host_entry
def scale_gradients(a: Any, b: Any, a_scales: Any, b_scales: Any, grad: Any) -> tuple[Any, Any]:
    """Return the gradients of both arrays of scales, for operands that `scaled_matmul` has accepted."""
    of_a_scales, of_b_scales = cl.empty_like(a_scales), cl.empty_like(b_scales)
    count, downs = len(b_scales) * b_scales.shape[1], cl.cdiv(len(a), kernels.GRADIENT_ROWS)
    parts = cl.empty_like(b_scales, (downs, count))
    if not operands.is_empty(a) and not operands.is_empty(b):
        factors = with_aligned_rows(a, None), with_aligned_rows(b.permute(), None)
        arguments = (*factors, a_scales, b_scales, grad, of_a_scales, parts)
        cl.launch(None, downs * len(b_scales), None, kernels.scale_gradients, arguments)
    elif not operands.is_empty(a):
        fill_with_empty_sums(None, of_a_scales)
    sum_columns(parts, cl.Array.from_parts(of_b_scales.pointer(), (count,)))
    return of_a_scales, of_b_scales
