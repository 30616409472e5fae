"""The checks of heads and options that all kinds of attention share."""

from __future__ import annotations

import math
import numbers
from typing import Any

import cudalang as cl
from cudalang.ir.protocol import describe
from cudalang.kernels.attention.problem import Band, Scoring

DTYPES = (cl.bfloat16, cl.float16)
MOST_ROWS = 2**30
_LARGEST_SCALE = 2e38  # times log2(e) it is still a float32, and it leaves weight only to the highest scores


def head_rules(heads: Any, key_heads: Any, dim: Any) -> tuple[tuple[str, Any], ...]:
    """Return each rule, and whether it holds."""
    return (
        ("dim must be a multiple of 8, from 8 to 256", (dim - 8) & ~248 == 0),
        ("the key heads must divide the heads", heads % key_heads == 0 if key_heads else heads == 0),
    )


def options(
    function: str,
    sizes: tuple[Any, Any, Any],
    causal: Any,
    scale: Any,
    window: Any,
    score_mod: Any,
    arguments: Any,
    stream: Any,
) -> tuple[Band, Scoring]:
    """`sizes` are the queries, the keys and dim."""
    queries, keys, dim = sizes
    if (capability := cl.get_compute_capability(stream)) < (8, 0):
        raise cl.UnsupportedFeatureError(
            "{} needs compute capability 8.0 or later, but the GPU has {}.{}".format(function, *capability)
        )
    scale = dim**-0.5 if scale is None else scale
    if not isinstance(scale, numbers.Real) or not abs(float(scale)) < math.inf:
        raise cl.InvalidValueError(f"{function}: 'scale' must be a finite number, not {scale}")
    if score_mod is not None and not callable(score_mod):
        raise cl.TypeCheckingError(f"{function}: 'score_mod' must be a function, not {describe(score_mod)}")
    if not isinstance(arguments, tuple) or (arguments and score_mod is None):
        raise cl.TypeCheckingError(f"{function}: 'score_args' must be a tuple, for a 'score_mod'")
    if isinstance(causal, cl.Array):
        raise cl.TypeCheckingError(f"{function}: 'causal' must be a bool. A 'score_mod' can apply a mask")
    left, right = _limits(function, window)
    # No limit need be longer than the rows, and the kernels' sums then stay small.
    right = 0 if causal else keys if right is None else min(right, keys)
    band = Band(None if left is None else min(left, queries), right)
    return band, Scoring(max(min(float(scale), _LARGEST_SCALE), -_LARGEST_SCALE), arguments, score_mod)


def _limits(function: str, window: Any) -> tuple[Any, Any]:
    if window is None:
        return None, None
    if not isinstance(window, tuple) or len(window) != 2:
        raise cl.TypeCheckingError(f"{function}: 'window' must be a tuple of two, not {describe(window)}")
    for limit in window:
        if limit is not None and (not isinstance(limit, numbers.Integral) or limit < 0):
            raise cl.InvalidValueError(
                f"{function}: a window's limit is None or an int from 0 up, not {limit}"
            )
    return window[0], window[1]
