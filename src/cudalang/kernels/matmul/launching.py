"""Launches the kernel that suits a product and the GPU."""

from __future__ import annotations

from typing import Any

import cudalang as cl
from cudalang.kernels import operands
from cudalang.kernels.matmul import batches, mma, split, split_tiling
from cudalang.kernels.matmul.checks import MAX_EXTENT
from cudalang.kernels.matmul.epilogue import bind_epilogue, sum_type
from cudalang.kernels.matmul.repacking import readable
from cudalang.kernels.matmul.tiling import choose_tiling, count_tiles
from cudalang.kernels.matmul.wgmma import gemm
from cudalang.layouts.mma import FP8, HALVES
from cudalang.layouts.shared_tiles import BANK_ROW

_MAX_TMA_RANK = 5


def multiply(stream: Any, a: Any, b: Any, out: Any, epilogue: Any, epilogue_args: Any) -> None:
    """Fill `out` with `a @ b`, for a host entry. Each has two axes or more, and the shapes agree."""
    if operands.is_empty(out):
        return
    if a.shape[-1] == 0:
        fill_with_empty_sums(stream, out, epilogue, epilogue_args)
    elif out.ndim == 2:
        _launch(stream, a, b, out, epilogue, epilogue_args)
    else:
        lefts, rights, results = (batches.stacked(each, out.ndim) for each in (a, b, out))
        (rows, has_even_rows), (result, has_even_results) = batches.folded(lefts), batches.folded(results)
        is_one_product = batches.product(rights.shape[:-2]) == 1 and len(rows) == len(result)
        if is_one_product and has_even_rows and has_even_results and len(rows) <= MAX_EXTENT:
            _launch(stream, rows, rights[(0,) * (out.ndim - 2)], result, epilogue, epilogue_args)
        else:
            _launch(stream, lefts, rights, results, epilogue, epilogue_args)


def _launch(stream: Any, a: Any, b: Any, out: Any, epilogue: Any, epilogue_args: Any) -> None:
    (a, a_is_k_major), (b, b_is_k_major) = readable(a, 1, stream), readable(b, 0, stream)
    has_wgmma = out.ndim <= _MAX_TMA_RANK and cl.get_compute_capability(stream) == (9, 0)
    launch = _launch_on_hopper if has_wgmma else mma.launch
    launch(stream, a, b, out, (a_is_k_major, b_is_k_major), epilogue, epilogue_args)


def _launch_on_hopper(
    stream: Any, a: Any, b: Any, out: Any, k_major: tuple[bool, bool], epilogue: Any, epilogue_args: Any
) -> None:
    (*batch, m, n), multiprocessors = out.shape, cl.device_properties(stream).multiprocessor_count
    # A TMA store ends a row at a multiple of 16 bytes, even if the array's ends sooner.
    staged = (
        out.dtype in HALVES
        and operands.has_aligned_rows(out, out.ndim - 1)
        and n * 2 % operands.ALIGNMENT == 0
    )
    steps, count = cl.cdiv(a.shape[-1] * a.dtype.itemsize, BANK_ROW), batches.product(batch)
    is_fp8 = a.dtype in FP8
    for largest_cluster in range(2, 0, -1):
        tiling, cycles = choose_tiling(m, n, steps, multiprocessors, staged, is_fp8, largest_cluster, count)
        if not batch and split_tiling.may_split(m, n, steps):
            chosen = split_tiling.choose_split(m, n, steps, multiprocessors, is_fp8)
            if split_tiling.is_quicker(chosen, cycles, m, n, steps):
                split.launch(stream, a, b, out, k_major, epilogue, epilogue_args, *chosen[:3])
                return
        arguments, clusters = (a, b, out, epilogue_args, epilogue, k_major, tiling, staged), multiprocessors
        if tiling.cluster > 1:
            clusters = operands.resident_clusters(stream, gemm, arguments, None, tiling.cluster)
        if clusters:
            blocks = min(count_tiles(tiling, m, n) * count, clusters) * tiling.cluster
            cl.launch(stream, blocks, None, gemm, arguments, programmatic_dependent_launch=True)
            return


def fill_with_empty_sums(stream: Any, out: Any, epilogue: Any = None, epilogue_args: Any = ()) -> None:
    cl.launch(
        stream, cl.cdiv(batches.product(out.shape), 256), 256, _empty_sum, (out, epilogue_args, epilogue)
    )


@cl.kernel
def _empty_sum(out: Any, epilogue_args: tuple[Any, ...], epilogue: cl.Constant[Any]) -> None:
    line, column = divmod(
        cl.int64(cl.block_index(0)) * cl.thread_count(0) + cl.thread_index(0), out.shape[-1]
    )
    if line < batches.product(out.shape[:-1]):
        *batch, row = batches.unravel(line, out.shape[:-1])
        out[(*batch, row, column)] = bind_epilogue(epilogue, epilogue_args)(
            sum_type(out.dtype)(0), cl.int32(row), cl.int32(column)
        )
