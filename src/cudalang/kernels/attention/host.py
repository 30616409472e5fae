"""`attention` and `packed_attention`, and their gradients: checks the operands, and allocates the results."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import cudalang as cl
from cudalang.kernels import operands
from cudalang.kernels.attention import checks, copies, launching
from cudalang.kernels.routing import library_function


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
    band, scoring = checks.options(
        "attention", _sizes(q, k), causal, scale, window, score_mod, score_args, stream
    )
    out = operands.result("attention", out, q.shape, q.dtype, stream, q, q=q, k=k, v=v)
    lse = cl.empty_like(q, q.shape[:3], cl.float32, stream=stream) if return_lse else None
    if not operands.is_empty(q):
        launching.attend(q, k, v, out, lse, launching.Problem(stream, None, band, scoring, window is None))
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
    band, scoring = checks.options(
        name, _sizes(first, second), causal, scale, window, score_mod, score_args, stream
    )
    out = operands.result(name, out, q.shape, q.dtype, stream, q, q=q, k=k, v=v, starts=starts)
    lse = cl.empty_like(q, q.shape[1::-1], cl.float32, stream=stream) if return_lse else None
    if not operands.is_empty(q):
        slots = launching.slots_of(starts, len(q), stream)
        problem = launching.Problem(stream, slots, band, scoring, window is None)
        launching.attend(first, second, third, _as_batch(out), _as_batch(lse), problem)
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
    band, scoring = checks.options(
        "attention", _sizes(*inputs[:2]), causal, scale, window, score_mod, score_args, stream
    )
    if operands.is_empty(dq) or operands.is_empty(dk):
        for each in gradients:
            copies.fill(each, 0.0, stream)
    else:
        slots = None if starts is None else launching.slots_of(starts, len(dq), stream)
        problem = launching.Problem(stream, slots, band, scoring, window is None)
        launching.differentiate(inputs, lses, gradients, problem, is_ordered)
    return dq, dk, dv


def _as_batch(packed: Any) -> Any:
    """View packed operands or logarithms as those of a batch of one."""
    if packed is None:
        return None
    x = packed.permute((1, 0, 2)) if packed.ndim == 3 else packed
    return cl.Array.from_parts(x.pointer(), (1, *x.shape), (0, *x.strides))


def _check_operands(function: str, q: Any, k: Any, v: Any, ndim: int) -> None:
    operands.check(function, "q", q, checks.DTYPES, ndim)
    operands.check(function, "k", k, [q.dtype], ndim)
    operands.check(function, "v", v, [q.dtype], ndim)
    first = "batch" if ndim == 4 else "tokens"
    rows = max(math.prod(q.shape[:-1]), k.shape[2 if ndim == 4 else 0])
    for rule, holds in (
        ("'k' and 'v' must have one shape", k.shape == v.shape),
        (f"the {first} and dim of 'q' and 'k' must agree", q.shape[:: ndim - 1] == k.shape[:: ndim - 1]),
        *checks.head_rules(q.shape[1], k.shape[1], q.shape[-1]),
        (f"there may be {checks.MOST_ROWS:,} rows of queries or keys", rows <= checks.MOST_ROWS),
    ):
        if not holds:
            raise cl.InvalidValueError(
                f"{function}: {rule}, but q is {q.shape}, k is {k.shape} and v is {v.shape}"
            )


def _check_starts(starts: Any, q: Any) -> None:
    operands.check("packed_attention", "starts", starts, [cl.int32], 1)
    if len(starts) < 1 + (len(q) > 0):
        raise cl.InvalidValueError("packed_attention: 'starts' needs one more entry than there are sequences")


def _sizes(q: Any, k: Any) -> tuple[Any, Any, Any]:
    return q.shape[2], k.shape[2], q.shape[3]
