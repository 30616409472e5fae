"""`softmax`, `rms_norm` and `layer_norm`, and their gradients."""

from __future__ import annotations

import math
import numbers
from typing import Any

import cudalang as cl
from cudalang.ir.protocol import describe
from cudalang.kernels.routing import library_function
from cudalang.kernels.rows.checks import check_rows, check_shaped, result_like
from cudalang.kernels.rows.gradient_planning import differentiate_rows
from cudalang.kernels.rows.gradients import LayerNormGradient, RmsNormGradient, SoftmaxGradient
from cudalang.kernels.rows.planning import scale_rows
from cudalang.kernels.rows.summaries import LayerNorm, RmsNorm, Softmax


@library_function
def softmax(x: Any, dim: cl.Constant[int] = -1, *, out: Any = None, stream: Any = None) -> Any:
    """`exp(x) / sum(exp(x))` along axis `dim`, computed in float32. `out` may be `x`.

    As in torch, -inf gives 0, and a row that has a NaN, +inf or nothing but -inf gives NaNs.
    """
    check_rows("softmax", "x", x, dim)
    out = result_like("softmax", out, stream, {"x": x})
    scale_rows(stream, _as_rows(x, dim), _as_rows(out, dim), Softmax())
    return out


@library_function
def rms_norm(x: Any, weight: Any = None, eps: float = 1e-6, *, out: Any = None, stream: Any = None) -> Any:
    """`x / sqrt(mean(x * x) + eps) * weight` along the last axis, computed in float32. `out` may be `x`.

    `weight` has one element for each column, of any of the three float types. The result has `x`'s type.
    """
    _check_norm("rms_norm", x, eps, weight=weight)
    out = result_like("rms_norm", out, stream, {"x": x}, weight=weight)
    scale_rows(stream, x, out, RmsNorm(weight, float(eps), _inverse_width(x)), weight)
    return out


@library_function
def layer_norm(
    x: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5, *, out: Any = None, stream: Any = None
) -> Any:
    """`(x - mean(x)) / sqrt(var(x) + eps) * weight + bias` along the last axis, computed in float32.

    `weight` and `bias` are as the weight of `rms_norm`. The result has `x`'s type, and `out` may be `x`.
    """
    _check_norm("layer_norm", x, eps, weight=weight, bias=bias)
    out = result_like("layer_norm", out, stream, {"x": x}, weight=weight, bias=bias)
    scale_rows(stream, x, out, LayerNorm(weight, bias, float(eps), _inverse_width(x)), weight, bias)
    return out


@cl.host_entry
def softmax_gradient(grad: Any, output: Any, dim: cl.Constant[int], *, stream: Any = None) -> Any:
    check_shaped("softmax", "grad", grad, output.shape, [output.dtype])
    result = cl.empty_like(output, stream=stream)
    arrays = tuple([_as_rows(each, dim) for each in (output, grad, result)])
    differentiate_rows(stream, arrays, SoftmaxGradient(), ())
    return result


@cl.host_entry
def norm_gradients(
    grad: Any,
    x: Any,
    weight: Any,
    bias: Any,
    eps: float,
    centred: cl.Constant[bool],
    by_weight: cl.Constant[bool],
    *,
    stream: Any = None,
) -> Any:
    """The gradients of `layer_norm` if `centred`, and else of `rms_norm`.

    They are that of `x`, then that of `weight` if `by_weight`, then that of `bias` unless it is None.
    """
    check_shaped("layer_norm" if centred else "rms_norm", "grad", grad, x.shape, [x.dtype])
    by_bias, x_grad = bias is not None, cl.empty_like(x, stream=stream)
    sums = tuple([cl.empty_like(each, stream=stream) for each in [weight] * by_weight + [bias] * by_bias])
    gradient = LayerNormGradient if centred else RmsNormGradient
    op = gradient(weight, float(eps), _inverse_width(x), by_weight, by_bias)
    differentiate_rows(stream, (x, grad, x_grad), op, sums)
    return (x_grad, *sums)


def _as_rows(array: Any, axis: int) -> Any:
    """A view whose last axis is `axis`."""
    last = axis % array.ndim
    if last == array.ndim - 1:
        return array
    return array.permute((*[each for each in tuple(range(array.ndim)) if each != last], last))


def _inverse_width(x: Any) -> Any:
    return 1 / max(x.shape[-1], 1)


def _check_norm(function: str, x: Any, eps: Any, **weights: Any) -> None:
    check_rows(function, "x", x)
    for name, array in weights.items():
        if array is not None:
            check_shaped(function, name, array, x.shape[-1:])
    if not isinstance(eps, numbers.Real):
        raise cl.TypeCheckingError(f"{function}: 'eps' must be a number, not {describe(eps)}")
    if not 0 <= float(eps) < math.inf:
        raise cl.InvalidValueError(f"{function}: 'eps' must be finite and not negative, not {eps}")
