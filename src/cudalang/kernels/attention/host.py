"""`attention` and `packed_attention`, and their gradients: checks the operands, and allocates the results."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable
from typing import Any

import cudalang as cl
from cudalang.ir.protocol import describe
from cudalang.kernels import operands
from cudalang.kernels.attention import launching
from cudalang.kernels.attention.problem import Band, Scoring
from cudalang.kernels.routing import library_function

_DTYPES = (cl.bfloat16, cl.float16)
_MOST_ROWS = 2**30
_LARGEST_SCALE = 2e38  # times log2(e) it is still a float32, and it leaves weight only to the highest scores


@library_function
def attention(
    q: Any,
    k: Any,
    v: Any,
    causal: bool = False,
    *,
    scale: float | None = None,
    window: tuple[int | None, int | None] | None = None,
    score_mod: cl.Constant[Callable[..., Any] | None] = None,
    score_args: tuple[Any, ...] = (),
    return_lse: cl.Constant[bool] = False,
    out: Any = None,
    stream: Any = None,
) -> Any:
    """`softmax(scale * q @ k.T) @ v` for each head.

    Args:
        q: (batch, heads, queries, dim), in bfloat16 or float16. dim is a multiple of 8, up to 256.
        k, v: (batch, key heads, keys, dim). Each key head serves `heads // key heads` consecutive heads.
        causal: Query i sees keys 0 to i, whatever the two lengths, as with torch's `is_causal`.
        scale: By default `dim ** -0.5`.
        window: With `(left, right)`, query i sees only keys i - left to i + right. None is no limit.
        score_mod: `score_mod(score, batch, head, query, key, *score_args)` is compiled into the kernel, and
            changes each scaled score before the softmax.
        return_lse: Also return the logarithm of each row's sum, as `float32` of (batch, heads, queries).
        out: Where to put the result, which has the shape and type of `q`.
        stream: As for `cudalang.launch`.
    """
    _check_operands("attention", q, k, v, 4)
    band, scoring = _options("attention", q, k, causal, scale, window, score_mod, score_args, stream)
    out = operands.result("attention", out, q.shape, q.dtype, stream, q, q=q, k=k, v=v)
    lse = cl.empty_like(q, q.shape[:3], cl.float32, stream=stream) if return_lse else None
    if not operands.is_empty(q):
        launching.attend(q, k, v, out, lse, launching.Problem(stream, None, band, scoring), window is None)
    return (out, lse) if return_lse else out


@library_function
def packed_attention(
    q: Any,
    k: Any,
    v: Any,
    starts: Any,
    causal: bool = False,
    *,
    scale: float | None = None,
    window: tuple[int | None, int | None] | None = None,
    score_mod: cl.Constant[Callable[..., Any] | None] = None,
    score_args: tuple[Any, ...] = (),
    return_lse: cl.Constant[bool] = False,
    out: Any = None,
    stream: Any = None,
) -> Any:
    """`attention` within each of several sequences, whose tokens follow each other.

    `q` is (tokens, heads, dim), and `k` and `v` are (tokens, key heads, dim). `starts` is `int32`, and rises
    from 0 to the number of tokens: sequence i has tokens `starts[i]` up to `starts[i + 1]`. `score_mod` gets
    the sequence's index, and places within it. The logarithms are (heads, tokens).
    """
    name = "packed_attention"
    _check_operands(name, q, k, v, 3)
    _check_starts(starts, q)
    first, second, third = [_as_batch(x) for x in (q, k, v)]
    band, scoring = _options(name, first, second, causal, scale, window, score_mod, score_args, stream)
    out = operands.result(name, out, q.shape, q.dtype, stream, q, q=q, k=k, v=v, starts=starts)
    lse = cl.empty_like(q, q.shape[1::-1], cl.float32, stream=stream) if return_lse else None
    if not operands.is_empty(q):
        problem = launching.Problem(stream, launching.slots_of(starts, len(q), stream), band, scoring)
        launching.attend(first, second, third, _as_batch(out), _as_batch(lse), problem, window is None)
    return (out, lse) if return_lse else out


@cl.host_entry
def attention_gradients(
    inputs: tuple[Any, ...],
    lses: tuple[Any, Any],
    starts: Any,
    causal: bool,
    scale: float | None,
    window: tuple[int | None, int | None] | None,
    score_mod: cl.Constant[Callable[..., Any] | None],
    score_args: tuple[Any, ...],
    is_ordered: bool,
    out: tuple[Any, ...] | None = None,
    stream: Any = None,
) -> tuple[Any, Any, Any]:
    """The gradients of q, k and v, for operands that the forward call has accepted.

    `inputs` are those three, the result and its gradient; `lses` the logarithms, and their gradient or None.
    With `is_ordered`, every sum has a fixed order. The arrays of `out` must suit TMA.
    """
    dq, dk, dv = gradients = out or tuple([cl.empty_like(x, stream=stream) for x in inputs[:3]])
    if starts is not None:
        inputs, lses, gradients = [tuple([_as_batch(x) for x in each]) for each in (inputs, lses, gradients)]
    band, scoring = _options(
        "attention", inputs[0], inputs[1], causal, scale, window, score_mod, score_args, stream
    )
    if operands.is_empty(dq) or operands.is_empty(dk):
        for each in gradients:
            launching.fill(each, 0.0, stream)
    else:
        slots = None if starts is None else launching.slots_of(starts, len(dq), stream)
        problem = launching.Problem(stream, slots, band, scoring)
        launching.differentiate(inputs, lses, gradients, problem, is_ordered)
    return dq, dk, dv


def _as_batch(packed: Any) -> Any:
    """View packed operands or logarithms as those of a batch of one."""
    if packed is None:
        return None
    x = packed.permute((1, 0, 2)) if packed.ndim == 3 else packed
    return cl.Array.from_parts(x.pointer(), (1, *x.shape), (0, *x.strides))


def _check_operands(function: str, q: Any, k: Any, v: Any, ndim: int) -> None:
    operands.check(function, "q", q, _DTYPES, ndim)
    operands.check(function, "k", k, [q.dtype], ndim)
    operands.check(function, "v", v, [q.dtype], ndim)
    first, (heads, key_heads) = "batch" if ndim == 4 else "tokens", (q.shape[1], k.shape[1])
    rows = max(math.prod(q.shape[:-1]), k.shape[2 if ndim == 4 else 0])
    for rule, holds in (
        ("'k' and 'v' must have one shape", k.shape == v.shape),
        (f"the {first} and dim of 'q' and 'k' must agree", q.shape[:: ndim - 1] == k.shape[:: ndim - 1]),
        ("dim must be a multiple of 8, from 8 to 256", (q.shape[-1] - 8) & ~248 == 0),
        ("the key heads must divide the heads", heads % key_heads == 0 if key_heads else heads == 0),
        (f"there may be {_MOST_ROWS:,} rows of queries or keys", rows <= _MOST_ROWS),
    ):
        if not holds:
            raise cl.InvalidValueError(
                f"{function}: {rule}, but q is {q.shape}, k is {k.shape} and v is {v.shape}"
            )


def _check_starts(starts: Any, q: Any) -> None:
    operands.check("packed_attention", "starts", starts, [cl.int32], 1)
    if len(starts) < 1 + (len(q) > 0):
        raise cl.InvalidValueError("packed_attention: 'starts' needs one more entry than there are sequences")


def _options(
    function: str,
    q: Any,
    k: Any,
    causal: Any,
    scale: Any,
    window: Any,
    score_mod: Any,
    arguments: Any,
    stream: Any,
) -> tuple[Band, Scoring]:
    if (capability := cl.get_compute_capability(stream)) < (8, 0):
        raise cl.UnsupportedFeatureError(
            "{} needs compute capability 8.0 or later, but the GPU has {}.{}".format(function, *capability)
        )
    scale = q.shape[3] ** -0.5 if scale is None else scale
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
    right = 0 if causal else k.shape[2] if right is None else min(right, k.shape[2])
    band = Band(None if left is None else min(left, q.shape[2]), right)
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
