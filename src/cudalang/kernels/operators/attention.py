"""Attention's operators."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.types import Number

from cudalang import kernels
from cudalang.errors import TypeCheckingError, UnsupportedFeatureError
from cudalang.kernels.attention.host import attention_gradients
from cudalang.kernels.operators.defining import autocast, checked, operator, row_major_like
from cudalang.kernels.operators.score_functions import function_at, function_for_backward, lend, note_forward
from cudalang.kernels.routing import entry_of


def _window(left: int | None, right: int | None) -> tuple[int | None, int | None] | None:
    return None if left is None and right is None else (left, right)


def _merged(arrays: list[Tensor | None], numbers: list[Number]) -> tuple[Any, ...]:
    """An operator's list cannot mix tensors and numbers, so `score_args` comes as two."""
    return tuple(number if array is None else array for array, number in zip(arrays, numbers, strict=True))


def _laid_out_like(x: Tensor) -> Tensor:
    """As in torch, a model that transposes the heads to the front can undo that without a copy."""
    if x.ndim == 4 and x.stride(1) < x.stride(2):
        return torch.empty_permuted(x.shape, (0, 2, 1, 3), dtype=x.dtype, device=x.device)
    return row_major_like(x)


def _run_backward(
    inputs: list[Tensor], lse: Tensor, d_lse: Tensor, starts: Tensor | None, *options: Any
) -> tuple[Tensor, Tensor, Tensor]:
    causal, scale, left, right, function, *score_args = options
    scoring = causal, scale, _window(left, right), function_for_backward(function, lse), _merged(*score_args)
    is_ordered = torch.are_deterministic_algorithms_enabled()
    dq, dk, dv = out = tuple(map(_laid_out_like, inputs[:3]))
    attention_gradients(tuple(inputs), (lse, d_lse), starts, *scoring, is_ordered, out)
    return dq, dk, dv


@operator(_run_backward)
def _attention_backward(
    inputs: list[Tensor],
    lse: Tensor,
    d_lse: Tensor,
    starts: Tensor | None,
    causal: bool,
    scale: float | None,
    left: int | None,
    right: int | None,
    function: int,
    arrays: list[Tensor | None],
    numbers: list[Number],
) -> tuple[Tensor, Tensor, Tensor]:
    return _laid_out_like(inputs[0]), _laid_out_like(inputs[1]), _laid_out_like(inputs[2])


def _gradients(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    starts: Tensor | None,
    causal: bool,
    scale: float | None,
    left: int | None,
    right: int | None,
    function: int,
    arrays: list[Tensor | None],
    numbers: list[Number],
    output: tuple[Tensor, Tensor],
    grad: tuple[Tensor, Tensor],
) -> tuple[Any, ...]:
    if any(each is not None and each.requires_grad for each in arrays):
        raise UnsupportedFeatureError("attention has no gradient for 'score_args'", "Detach them.")
    options = causal, scale, left, right, function, arrays, numbers
    return (
        *_attention_backward([q, k, v, output[0], grad[0]], output[1], grad[1], starts, *options),
        None,
        None,
    )


def _keywords(scale: Any, left: Any, right: Any, function: int, *score_args: Any) -> dict[str, Any]:
    return {
        "scale": scale,
        "window": _window(left, right),
        "score_mod": function_at(function),
        "score_args": _merged(*score_args),
        "return_lse": True,
    }


def _run(q: Tensor, k: Tensor, v: Tensor, starts: Tensor | None, causal: bool, *options: Any) -> Any:
    if starts is None:
        out, lse = entry_of(kernels.attention)(q, k, v, causal, out=_laid_out_like(q), **_keywords(*options))
    else:
        out, lse = entry_of(kernels.packed_attention)(q, k, v, starts, causal, **_keywords(*options))
    note_forward(options[3], lse)
    return out, lse


@operator(_run, _gradients)
def _attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    starts: Tensor | None,
    causal: bool,
    scale: float | None,
    left: int | None,
    right: int | None,
    function: int,
    arrays: list[Tensor | None],
    numbers: list[Number],
) -> tuple[Tensor, Tensor]:
    rows = q.shape[:3] if starts is None else q.shape[1::-1]
    return _laid_out_like(q), q.new_empty(rows, dtype=torch.float32)


@checked
def attention(
    q: Tensor, k: Tensor, v: Tensor, causal: bool = False, *, scale: float | None = None, **options: Any
) -> Any:
    return _attend(q, k, v, None, causal, scale, **options)


@checked
def packed_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    starts: Tensor,
    causal: bool = False,
    *,
    scale: float | None = None,
    **options: Any,
) -> Any:
    return _attend(q, k, v, starts, causal, scale, **options)


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    starts: Tensor | None,
    causal: bool,
    scale: float | None,
    window: Any = None,
    score_mod: Callable[..., Any] | None = None,
    score_args: tuple[Any, ...] = (),
    return_lse: bool = False,
) -> Any:
    options, loan = _scoring("attention", window, score_mod, score_args)
    out, lse = _attention(*autocast(q, k, v), starts, bool(causal), scale, *options)
    if loan is not None and out.grad_fn is not None:
        out.grad_fn.loan = loan
    return (out, lse) if return_lse else out


def _scoring(name: str, window: Any, score_mod: Any, score_args: Any) -> tuple[tuple[Any, ...], Any]:
    """Return an operator's last five inputs, and the function's loan."""
    if window is not None and not (isinstance(window, tuple) and len(window) == 2):
        raise TypeCheckingError(f"{name}: 'window' must be a tuple of two, not {window}")
    if not isinstance(score_args, tuple) or not all(isinstance(x, (Tensor, int, float)) for x in score_args):
        raise TypeCheckingError(
            f"{name}: as an operator, 'score_args' must be a tuple of tensors and numbers"
        )
    arrays = [each if isinstance(each, Tensor) else None for each in score_args]
    numbers = [0 if isinstance(each, Tensor) else each for each in score_args]
    place, loan = lend(score_mod)
    return (*(window or (None, None)), place, arrays, numbers), loan


def _run_paged(q: Tensor, keys: Tensor, values: Tensor, table: Tensor, lengths: Tensor, *options: Any) -> Any:
    return entry_of(kernels.paged_attention)(q, keys, values, table, lengths, **_keywords(*options))


def _no_gradients() -> tuple[Any, ...]:
    raise UnsupportedFeatureError(
        "paged_attention has no gradient", "Call it under torch.no_grad(), and train with attention."
    )


@operator(_run_paged, _no_gradients)
def _paged_attention(
    q: Tensor,
    keys: Tensor,
    values: Tensor,
    page_table: Tensor,
    lengths: Tensor,
    scale: float | None,
    left: int | None,
    right: int | None,
    function: int,
    arrays: list[Tensor | None],
    numbers: list[Number],
) -> tuple[Tensor, Tensor]:
    return row_major_like(q), q.new_empty(q.shape[:2], dtype=torch.float32)


@checked
def paged_attention(
    q: Tensor,
    keys: Tensor,
    values: Tensor,
    page_table: Tensor,
    lengths: Tensor,
    *,
    scale: float | None = None,
    window: Any = None,
    score_mod: Any = None,
    score_args: Any = (),
    return_lse: bool = False,
) -> Any:
    """Autocast rounds `q` alone: rounding the pages would copy them all."""
    options, _loan = _scoring("paged_attention", window, score_mod, score_args)
    out, lse = _paged_attention(*autocast(q), keys, values, page_table, lengths, scale, *options)
    return (out, lse) if return_lse else out
