"""The checks that all the matrix products make."""

from __future__ import annotations

from typing import Any

import cudalang as cl
from cudalang.kernels import operands
from cudalang.layouts.mma import FP8, HALVES

MAX_EXTENT = 2**31 - 1024  # leaves room for a tile that overhangs


def check_factors(function: str, stream: Any, **factors: Any) -> None:
    """Raise an error unless this GPU can multiply the two arrays' types, and index their axes."""
    (first, a), (second, b) = factors.items()
    if a.dtype is not b.dtype and not (a.dtype in FP8 and b.dtype in FP8):
        raise cl.TypeCheckingError(f"{function}: '{first}' holds {a.dtype}, but '{second}' holds {b.dtype}")
    if max(0, *a.shape, *b.shape) > MAX_EXTENT:
        raise cl.InvalidValueError(
            f"{function}: an axis may have {MAX_EXTENT:,} elements, not {max(0, *a.shape, *b.shape):,}"
        )
    capability = cl.get_compute_capability(stream)
    if capability < (needed := (8, 9) if a.dtype in FP8 else (8, 0)):
        raise cl.UnsupportedFeatureError(
            "{} of {} needs compute capability {}.{} or later, but the GPU has {}.{}".format(
                function, a.dtype, *needed, *capability
            )
        )


def result_type(dtype: cl.DType) -> cl.DType:
    return cl.int32 if dtype is cl.int8 else cl.bfloat16 if dtype in FP8 else dtype


def product_result(function: str, out: Any, shape: Any, stream: Any, like: Any, **inputs: Any) -> Any:
    """Return a new array for a product of `like`, or `out` if it is suitable."""
    if out is not None:
        operands.check(function, "out", out, [cl.int32] if like.dtype is cl.int8 else [*HALVES, cl.float32])
    dtype = result_type(like.dtype) if out is None else out.dtype
    return operands.result(function, out, shape, dtype, stream, like, **inputs)
