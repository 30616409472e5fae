"""Attention's operators."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.types import Number

from cudalang import kernels
from cudalang.compilation.specialization import Constant
from cudalang.errors import TypeCheckingError, UnsupportedFeatureError
from cudalang.kernels.attention.host import attention_gradients
from cudalang.kernels.operators.defining import autocast, checked, operator, row_major_like
from cudalang.kernels.routing import entry_of
from cudalang.runtime.tracers import active_tracer


@dataclass
class _Loan:
    """The function of an eager call. Only that call and its autograd node keep it alive."""

    function: Callable[..., Any]


# An operator cannot take a function, so it takes a place: a negative one for a loan. A traced graph keeps
# its place for good, and functions that compile alike have one.
_loans: weakref.WeakValueDictionary[int, _Loan] = weakref.WeakValueDictionary()
_functions: list[Callable[..., Any] | None] = [None]
_places, _lock = {Constant(None): 0}, threading.Lock()


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _place_of(score_mod: Callable[..., Any] | None) -> int:
    with _lock:
        if (place := _places.setdefault(Constant(score_mod), len(_functions))) == len(_functions):
            _functions.append(score_mod)
    return place


def _function_at(place: int) -> Callable[..., Any] | None:
    return _loans[place].function if place < 0 else _functions[place]


def _is_traced() -> bool:
    return (
        torch.compiler.is_compiling() or bool(active_tracer()) or torch._C._are_functorch_transforms_active()
    )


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
    scoring = causal, scale, _window(left, right), _function_at(function), _merged(*score_args)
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


def _run(q: Tensor, k: Tensor, v: Tensor, starts: Tensor | None, causal: bool, *options: Any) -> Any:
    scale, left, right, function, *score_args = options
    named = {
        "window": _window(left, right),
        "score_mod": _function_at(function),
        "score_args": _merged(*score_args),
        "out": _laid_out_like(q),
    }
    if starts is None:
        return entry_of(kernels.attention)(q, k, v, causal, scale=scale, return_lse=True, **named)
    return entry_of(kernels.packed_attention)(q, k, v, starts, causal, scale=scale, return_lse=True, **named)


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
    if window is not None and not (isinstance(window, tuple) and len(window) == 2):
        raise TypeCheckingError(f"attention: 'window' must be a tuple of two, not {window}")
    if not isinstance(score_args, tuple) or not all(isinstance(x, (Tensor, int, float)) for x in score_args):
        raise TypeCheckingError(
            "attention: as an operator, 'score_args' must be a tuple of tensors and numbers"
        )
    arrays = [each if isinstance(each, Tensor) else None for each in score_args]
    numbers = [0 if isinstance(each, Tensor) else each for each in score_args]
    if score_mod is None or _is_traced():
        loan, place = None, _place_of(score_mod)
    else:
        loan = _Loan(score_mod)
        _loans[place := -id(loan)] = loan
    options = bool(causal), scale, *(window or (None, None)), place, arrays, numbers
    out, lse = _attention(*autocast(q, k, v), starts, *options)
    if loan is not None and out.grad_fn is not None:
        out.grad_fn.loan = loan
    return (out, lse) if return_lse else out
