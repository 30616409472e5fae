"""`matmul` and `linear`: they check their operands, and work out the result's shape."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import cudalang as cl
from cudalang.ir.protocol import describe
from cudalang.kernels import operands
from cudalang.kernels.matmul.batches import with_axis
from cudalang.kernels.matmul.checks import check_factors, product_result
from cudalang.kernels.matmul.epilogue import takes_coordinates
from cudalang.kernels.matmul.launching import multiply
from cudalang.kernels.routing import library_function
from cudalang.layouts.mma import FP8, HALVES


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
    """`a @ b` for bfloat16, float16 or fp8, summed in float32, or for int8, summed in int32.

    Vectors and leading axes are treated as by `torch.matmul`. The result has the operands' type, or bfloat16
    for fp8 and int32 for int8; for floats, `out` may be of either 16-bit type or float32.
    `epilogue(value)` or `epilogue(value, row, column, *epilogue_args)` is compiled into the kernel, and
    changes each sum before it is stored. With coordinates, it is called once for each element.
    """
    _check_factor("matmul", "a", a, (*HALVES, *FP8, cl.int8))
    _check_factor("matmul", "b", b, (*HALVES, *FP8, cl.int8))
    check_factors("matmul", stream, a=a, b=b)
    _check_epilogue(epilogue, epilogue_args, a.ndim == b.ndim == 2)
    out = product_result("matmul", out, _result_shape(a, b), stream, a, a=a, b=b)
    multiply(stream, *_as_matrices(a, b, out), epilogue, epilogue_args)
    return out


@library_function
def linear(x: Any, weight: Any, bias: Any = None, *, out: Any = None, stream: Any = None) -> Any:
    """`x @ weight.T + bias` for bfloat16 or float16, summed in float32 and rounded once.

    `x` is (..., inputs), and `weight` (outputs, inputs). `bias` and `out` may be of either type, or float32.
    """
    _check_factor("linear", "x", x, HALVES)
    operands.check("linear", "weight", weight, HALVES, ndim=2)
    check_factors("linear", stream, x=x, weight=weight)
    if x.shape[-1] != weight.shape[1]:
        raise cl.InvalidValueError(
            f"linear: the last axes of 'x' and 'weight' must match, but they are {x.shape} and {weight.shape}"
        )
    if bias is not None:
        operands.check("linear", "bias", bias, (*HALVES, cl.float32), ndim=1)
        if len(bias) != len(weight):
            raise cl.InvalidValueError(f"linear: 'bias' must have shape ({len(weight)},), not {bias.shape}")
    extras = {} if bias is None else {"bias": bias}
    out = product_result("linear", out, (*x.shape[:-1], len(weight)), stream, x, x=x, weight=weight, **extras)
    epilogue = None if bias is None else _add_bias
    multiply(stream, *_as_matrices(x, weight.permute(), out), epilogue, tuple(extras.values()))
    return out


def _add_bias(value: Any, row: Any, column: Any, bias: Any) -> Any:
    return value + cl.float32(bias[column])


def _check_factor(function: str, name: str, array: Any, allowed: tuple[cl.DType, ...]) -> None:
    operands.check(function, name, array, allowed)
    if array.ndim == 0:
        raise cl.InvalidValueError(f"{function}: '{name}' must have at least one axis")


def _check_epilogue(epilogue: object, epilogue_args: object, has_two_matrices: bool) -> None:
    if epilogue is not None and not callable(epilogue):
        raise cl.TypeCheckingError(f"matmul: 'epilogue' must be a function, not {describe(epilogue)}")
    if not isinstance(epilogue_args, tuple):
        raise cl.TypeCheckingError(f"matmul: 'epilogue_args' must be a tuple, not {describe(epilogue_args)}")
    has_coordinates = epilogue is not None and takes_coordinates(epilogue)
    if epilogue_args and not has_coordinates:
        raise cl.TypeCheckingError(
            "matmul: 'epilogue_args' need an epilogue(value, row, column, *epilogue_args)"
        )
    if has_coordinates and not has_two_matrices:
        raise cl.InvalidValueError("matmul: an 'epilogue' with coordinates needs 'a' and 'b' to have 2 axes")


def _result_shape(a: Any, b: Any) -> tuple[Any, ...]:
    rank = max(a.ndim, b.ndim, 2)
    lefts, rights = (((1,) * (rank - each.ndim) + each.shape)[:-2] for each in (a, b))
    pairs = list(zip(lefts, rights, strict=True))
    broadcasts = [(left == right) | (left == 1) | (right == 1) for left, right in pairs]
    if not all([a.shape[-1] == b.shape[-2:][0], *broadcasts]):
        raise cl.InvalidValueError(f"matmul: shapes {a.shape} and {b.shape} cannot be multiplied")
    batch = [right if left == 1 else left for left, right in pairs]
    return (*batch, *a.shape[-2:-1], *b.shape[1:][-1:])


def _as_matrices(a: Any, b: Any, out: Any) -> tuple[Any, Any, Any]:
    """Turn a vector `a` into a row, and a vector `b` into a column."""
    if b.ndim == 1:
        b, out = with_axis(b, 1), with_axis(out, out.ndim)
    if a.ndim == 1:
        a, out = with_axis(a, 0), with_axis(out, out.ndim - 1)
    return a, b, out
