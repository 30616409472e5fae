"""`tile.softmax_step`."""

from __future__ import annotations

from typing import Any

import cudalang as cl
from cudalang.ops.core.arguments import expect_number, wrong_value
from cudalang.ops.core.builtin import builtin
from cudalang.ops.math.numeric.conversion import convert
from cudalang.tile.allocation import element_type
from cudalang.tile.operations.arguments import expect_tile
from cudalang.tile.recording import steps
from cudalang.tile.recording.program import record
from cudalang.tile.values import Fragment

_WEIGHT_TYPES = (cl.float32, cl.tfloat32, cl.bfloat16, cl.float16, cl.float8_e5m2, cl.float8_e4m3fn)


def _expect_floats(value: object, name: str, axes: int, rows: int | None = None) -> Any:
    fragment = expect_tile(value, name, Fragment)
    if fragment.dtype is not cl.float32 or len(fragment.shape) != axes:
        kind = "vector" if axes == 1 else "matrix"
        raise wrong_value(f"{name} must be a float32 {kind}, not {fragment.dtype} of shape {fragment.shape}")
    if rows is not None and fragment.shape[0] != rows:
        raise wrong_value(f"{name} has {fragment.shape[0]} rows, but scores has {rows}")
    return fragment


@builtin
def softmax_step(
    scores: Fragment,
    peak: Fragment,
    total: Fragment,
    *sums: Fragment,
    scale: Any = 1.0,
    dtype: cl.DType = cl.float32,
) -> Fragment:
    """Take some more columns into a softmax along rows, and return their `exp(scores * scale - peak)`.

    These weights have the type `dtype`, and their sum is added to `total`. Start with a `peak` of minus
    infinity and a `total` of zero. If the weights would be too large, the peak first rises to the row's
    maximum, and `total` and that row of each of `sums` shrink to match. Otherwise it may stay where it is.
    """
    rows = _expect_floats(scores, "scores", 2).shape[0]
    _expect_floats(peak, "peak", 1, rows)
    _expect_floats(total, "total", 1, rows)
    for each in sums:
        _expect_floats(each, "each of sums", 2, rows)
    if element_type(dtype) not in _WEIGHT_TYPES:
        raise wrong_value(f"dtype must be one of {', '.join(map(str, _WEIGHT_TYPES))}, not {dtype}")
    factor = cl.Scalar(convert(expect_number(scale, "scale"), cl.float32))
    weights = Fragment.new(scores.shape, dtype)
    record(steps.SoftmaxStep(scores, factor, peak, total, sums, weights))
    return weights
