"""`matmul`: checks the operands, repacks those that the fast kernels cannot read, and launches one."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import cudalang as cl
from cudalang.ir.protocol import describe
from cudalang.kernels import operands
from cudalang.kernels.matmul import mma
from cudalang.kernels.matmul.epilogue import bind_epilogue, takes_coordinates
from cudalang.kernels.matmul.tiling import choose_tiling, count_tiles
from cudalang.kernels.matmul.wgmma import gemm
from cudalang.kernels.routing import library_function
from cudalang.layouts.mma import FP8, HALVES
from cudalang.layouts.shared_tiles import BANK_ROW

_MAX_EXTENT = 2**31 - 1024  # leaves room for a tile that overhangs
_TILE = 32


@library_function
def matmul(
    a: Any,
    b: Any,
    *,
    epilogue: cl.Constant[Callable[..., Any] | None] = None,
    epilogue_args: tuple[Any, ...] = (),
    out: Any = None,
    stream: Any = None,
) -> Any:
    """`a @ b` for matrices of bfloat16, float16 or fp8, summed in float32.

    The result has the operands' type, or bfloat16 for fp8; `out` may be of either 16-bit type or float32.
    `epilogue(value)` or `epilogue(value, row, column, *epilogue_args)` is compiled into the kernel, and
    changes each float32 sum before it is stored. With coordinates, it is called once for each element.
    """
    _check_operands(a, b, epilogue, epilogue_args)
    (m, k), n = a.shape, b.shape[1]
    capability, is_fp8 = cl.get_compute_capability(stream), a.dtype in FP8
    if capability < (needed := (8, 9) if is_fp8 else (8, 0)):
        raise cl.UnsupportedFeatureError(
            "matmul of {} needs compute capability {}.{} or later, but the GPU has {}.{}".format(
                a.dtype, *needed, *capability
            )
        )
    if out is not None:
        operands.check("matmul", "out", out, (*HALVES, cl.float32))
    dtype = out.dtype if out is not None else cl.bfloat16 if is_fp8 else a.dtype
    out = operands.result("matmul", out, (m, n), dtype, stream, a, a=a, b=b)
    if m == 0 or n == 0:
        return out
    if k == 0:
        cl.launch(stream, cl.cdiv(m * n, 256), 256, _empty_sum, (out, epilogue_args, epilogue))
        return out
    (a, a_is_k_major), (b, b_is_k_major) = _readable(a, 1, stream), _readable(b, 0, stream)
    launch = _launch_on_hopper if capability == (9, 0) else mma.launch
    launch(stream, a, b, out, (a_is_k_major, b_is_k_major), epilogue, epilogue_args)
    return out


def _launch_on_hopper(
    stream: Any, a: Any, b: Any, out: Any, k_major: tuple[bool, bool], epilogue: Any, epilogue_args: Any
) -> None:
    (m, n), multiprocessors = out.shape, cl.device_properties(stream).multiprocessor_count
    # A TMA store ends a row at a multiple of 16 bytes, even if the array's ends sooner.
    staged = out.dtype in HALVES and operands.has_aligned_rows(out, 1) and n * 2 % operands.ALIGNMENT == 0
    steps = cl.cdiv(a.shape[1] * a.dtype.itemsize, BANK_ROW)
    for largest_cluster in range(2, 0, -1):
        tiling = choose_tiling(m, n, steps, multiprocessors, staged, a.dtype in FP8, largest_cluster)
        arguments, clusters = (a, b, out, epilogue_args, epilogue, k_major, tiling, staged), multiprocessors
        if tiling.cluster > 1:
            clusters = operands.resident_clusters(stream, gemm, arguments, None, tiling.cluster)
        if clusters:
            blocks = min(count_tiles(tiling, m, n), clusters) * tiling.cluster
            cl.launch(stream, blocks, None, gemm, arguments, programmatic_dependent_launch=True)
            return


def _check_operands(a: Any, b: Any, epilogue: object, epilogue_args: object) -> None:
    operands.check("matmul", "a", a, HALVES + FP8, ndim=2)
    operands.check("matmul", "b", b, HALVES + FP8, ndim=2)
    if a.dtype is not b.dtype and not (a.dtype in FP8 and b.dtype in FP8):
        raise cl.TypeCheckingError(f"matmul: 'a' holds {a.dtype}, but 'b' holds {b.dtype}")
    if a.shape[1] != b.shape[0]:
        raise cl.InvalidValueError(f"matmul: shapes {a.shape} and {b.shape} cannot be multiplied")
    if max(*a.shape, *b.shape) > _MAX_EXTENT:
        raise cl.InvalidValueError(
            f"matmul: an axis may have {_MAX_EXTENT:,} elements, not {max(*a.shape, *b.shape):,}"
        )
    if epilogue is not None and not callable(epilogue):
        raise cl.TypeCheckingError(f"matmul: 'epilogue' must be a function, not {describe(epilogue)}")
    if not isinstance(epilogue_args, tuple):
        raise cl.TypeCheckingError(f"matmul: 'epilogue_args' must be a tuple, not {describe(epilogue_args)}")
    if epilogue_args and not (epilogue is not None and takes_coordinates(epilogue)):
        raise cl.TypeCheckingError(
            "matmul: 'epilogue_args' need an epilogue(value, row, column, *epilogue_args)"
        )


def _readable(array: Any, k_axis: int, stream: Any) -> tuple[Any, bool]:
    """The operand, or a copy of it, with aligned rows; and whether those run along K, as fp8's must."""
    if operands.has_aligned_rows(array, k_axis):
        return array, True
    if array.dtype in HALVES and operands.has_aligned_rows(array, 1 - k_axis):
        return array, False
    extent, depth = array.shape[1 - k_axis], array.shape[k_axis]
    padded = depth + -depth % (operands.ALIGNMENT // array.dtype.itemsize)
    copy = cl.empty_like(array, (extent, padded), stream=stream)[:, :depth]
    transposing = abs(array.strides[k_axis]) > abs(array.strides[1 - k_axis])
    tiles = cl.cdiv(extent, _TILE) * cl.cdiv(depth, _TILE)
    cl.launch(stream, tiles, None, _repack, (array, copy, k_axis, transposing))
    return (copy if k_axis else copy.permute()), True


@cl.kernel(thread_count=(_TILE, 8))
def _repack(source: Any, copy: Any, k_axis: cl.Constant[int], transposing: cl.Constant[bool]) -> None:
    """Through a shared tile, so that both sides are read along their shorter stride."""
    tile = cl.shared_array((_TILE, _TILE + 1), copy.dtype)
    top, left = (_TILE * at for at in divmod(cl.block_index(0), cl.cdiv(copy.shape[1], _TILE)))
    x = cl.thread_index(0)
    for y in range(cl.thread_index(1), _TILE, 8):
        i, j = (x, y) if transposing else (y, x)
        if top + i < copy.shape[0] and left + j < copy.shape[1]:
            tile[i, j] = source[top + i, left + j] if k_axis else source[left + j, top + i]
    cl.syncthreads()
    for y in range(cl.thread_index(1), _TILE, 8):
        if top + y < copy.shape[0] and left + x < copy.shape[1]:
            copy[top + y, left + x] = tile[y, x]


@cl.kernel
def _empty_sum(out: Any, epilogue_args: tuple[Any, ...], epilogue: cl.Constant[Any]) -> None:
    row, column = divmod(cl.int64(cl.block_index(0)) * cl.thread_count(0) + cl.thread_index(0), out.shape[1])
    if row < out.shape[0]:
        out[row, column] = bind_epilogue(epilogue, epilogue_args)(
            cl.float32(0), cl.int32(row), cl.int32(column)
        )
