"""`softmax` and `rms_norm`: checks their operands, and chooses how to deal out the rows."""

from __future__ import annotations

import math
import numbers
from typing import Any, NamedTuple

import cudalang as cl
from cudalang.ir.protocol import describe
from cudalang.kernels import operands
from cudalang.kernels.routing import library_function
from cudalang.kernels.rows.kernels import (
    LINE_VECTORS,
    MAX_WARPS,
    WARP,
    RmsNorm,
    RowAxes,
    RowTiling,
    Softmax,
    in_registers,
    in_shared_memory,
    in_two_passes,
)

_FLOATS = (cl.float32, cl.bfloat16, cl.float16)
_MAX_WIDTH = 1 << 30  # columns are int32, and a thread's may lie past the end
_MAX_BLOCKS = 8  # in a cluster


@library_function
def softmax(x: Any, *, out: Any = None, stream: Any = None) -> Any:
    """`exp(x) / sum(exp(x))` along the last axis, computed in float32. `out` may be `x`.

    As in torch, -inf gives 0, and a row that has a NaN, +inf or nothing but -inf gives NaNs.
    """
    _check_rows("softmax", x)
    out = _result("softmax", out, x, stream)
    _launch(stream, x, out, Softmax())
    return out


@library_function
def rms_norm(x: Any, weight: Any, eps: float = 1e-6, *, out: Any = None, stream: Any = None) -> Any:
    """`x / sqrt(mean(x * x) + eps) * weight` along the last axis, computed in float32. `out` may be `x`.

    `weight` has one element for each column, of any of the three float types. The result has `x`'s type.
    """
    _check_rows("rms_norm", x)
    operands.check("rms_norm", "weight", weight, _FLOATS)
    width = x.shape[-1]
    if weight.shape != (width,):
        raise cl.InvalidValueError(f"rms_norm: 'weight' must have shape {(width,)}, not {weight.shape}")
    if not isinstance(eps, numbers.Real):
        raise cl.TypeCheckingError(f"rms_norm: 'eps' must be a number, not {describe(eps)}")
    if not 0 <= float(eps) < math.inf:
        raise cl.InvalidValueError(f"rms_norm: 'eps' must be finite and not negative, not {eps}")
    out = _result("rms_norm", out, x, stream, weight=weight)
    _launch(
        stream, x, out, RmsNorm(weight, float(eps), 1 / max(width, 1)), operands.has_aligned_rows(weight, 0)
    )
    return out


def _check_rows(function: str, x: Any) -> None:
    operands.check(function, "x", x, _FLOATS)
    if not x.ndim:
        raise cl.InvalidValueError(f"{function}: 'x' must have at least one axis")
    if x.shape[-1] > _MAX_WIDTH:
        raise cl.InvalidValueError(
            f"{function}: a row can have {_MAX_WIDTH:,} elements, but those of 'x' have {x.shape[-1]:,}"
        )


def _result(function: str, out: Any, x: Any, stream: Any, **inputs: Any) -> Any:
    result = operands.result(function, out, x.shape, x.dtype, stream, x, **inputs)
    if out is not None and not operands.is_empty(x):
        axes = zip(x.shape, x.strides, out.strides, strict=True)
        if not (out.pointer() == x.pointer() and all((size == 1) | (a == b) for size, a, b in axes)):
            operands.refuse_overlap(function, out, x=x)
    return result


def _merged_axes(x: Any, out: Any) -> tuple[Any, tuple[tuple[Any, Any, Any], ...]]:
    """Merge the leading axes where both arrays allow it, which saves the kernel a division for each.

    Returns how many are left, and those as a size and two strides each, outermost first. Unit axes pad them.
    """
    count = 0
    axes: tuple[Any, ...] = ((1, 0, 0),) * max(x.ndim - 1, 1)
    for size, *strides in reversed(list(zip(x.shape, x.strides, out.strides, strict=True))[:-1]):
        inner_size, *inner = axes[0]
        if count and strides == [inner_size * stride for stride in inner]:
            axes = ((inner_size * size, *inner), *axes[1:])
        elif size > 1:
            count, axes = count + 1, ((size, strides[0], strides[1]), *axes[:-1])
    return max(count, 1), axes


def _access(x: Any, out: Any, axes: tuple[tuple[Any, Any, Any], ...]) -> tuple[Any, Any]:
    """The elements in one access, and whether rows are ragged."""
    size = x.dtype.itemsize
    vector = operands.ALIGNMENT // size
    offsets = [
        (operands.address_of(x) // size, operands.address_of(out) // size),
        *[axis[1:] for axis in axes],
    ]
    if x.strides[-1] != 1 or out.strides[-1] != 1 or any((a - b) % vector for a, b in offsets):
        return 1, False
    return vector, bool(x.shape[-1] % vector != 0 or any(a % vector for a, _ in offsets))


class _Plan(NamedTuple):
    kernel: cl.Kernel
    tiling: RowTiling
    threads: int  # of one block, that share a row
    rows: int = 1  # in one block
    blocks: int = 1  # that share a row


def _plan(width: int, vector: int, ragged: bool, has_clusters: bool, most_blocks: int) -> _Plan:
    """Small blocks, so that some of those on a multiprocessor are loading while others compute."""
    vectors = max(width // vector - ragged, 1)
    if vectors <= 16:
        return _Plan(in_registers, RowTiling(vector, 4, 4, ragged, "warp"), 4, 32)
    warps = cl.cdiv(vectors, 4 * WARP)
    if warps == 1:
        return _Plan(in_registers, RowTiling(vector, 4, WARP, ragged, "warp"), WARP, 4)
    if warps <= 8:
        return _Plan(
            in_registers, RowTiling(vector, 4, WARP, ragged, "block"), warps * WARP, max(4 // warps, 1)
        )
    warps = cl.cdiv(vectors, 8 * WARP)
    blocks = min(cl.cdiv(warps, 8), most_blocks) if has_clusters else 1
    scope = "cluster" if blocks > 1 else "block"
    if warps > MAX_WARPS // _MAX_BLOCKS * blocks:
        return _Plan(in_two_passes, RowTiling(vector, 4, WARP, ragged, scope), 512, 1, blocks)
    threads = cl.cdiv(warps, blocks) * WARP
    skewed = ragged and blocks * threads * 8 >= vectors + LINE_VECTORS - 1  # if there is room for it
    kernel = in_shared_memory if vector > 1 and has_clusters else in_registers
    return _Plan(kernel, RowTiling(vector, 8, WARP, ragged, scope, skewed), threads, 1, blocks)


def _launch(stream: Any, x: Any, out: Any, op: Any, aligned: Any = True) -> None:
    if operands.is_empty(x):
        return
    (count, axes), rows = _merged_axes(x, out), math.prod(x.shape[:-1])
    vector, ragged = _access(x, out, axes) if aligned else (1, False)
    steps = cl.int64(x.strides[-1]), cl.int64(out.strides[-1])
    wide = tuple([tuple([cl.int64(number) for number in axis]) for axis in axes])
    for most_blocks in range(_MAX_BLOCKS, 0, -1):
        plan = _plan(x.shape[-1], vector, ragged, cl.get_compute_capability(stream) >= (9, 0), most_blocks)
        for length in tuple(range(1, len(axes) + 1)):  # unrolled, as each length makes another kernel
            layout = RowAxes(cl.int64(rows), x.shape[-1], wide[:length][::-1], steps)
            if length == count and _launch_if_it_fits(stream, plan, rows, (x, out, op, layout, plan.tiling)):
                return


def _launch_if_it_fits(stream: Any, plan: _Plan, rows: Any, arguments: tuple[Any, ...]) -> bool:
    blocks, threads = cl.cdiv(rows, plan.rows) * plan.blocks, (plan.threads, plan.rows)
    if plan.blocks == 1:
        cl.launch(stream, blocks, threads, plan.kernel, arguments)
    elif operands.resident_clusters(stream, plan.kernel, arguments, threads, plan.blocks):
        cl.launch(stream, blocks, threads, plan.kernel, arguments, block_in_cluster_count=plan.blocks)
    else:
        return False
    return True
