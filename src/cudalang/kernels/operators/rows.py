"""The operators that work along rows."""

from __future__ import annotations

from torch import Tensor

from cudalang import kernels
from cudalang.kernels.operators.defining import operator, row_major_like
from cudalang.kernels.routing import entry_of


@operator(entry_of(kernels.softmax))
def softmax(x: Tensor) -> Tensor:
    return row_major_like(x)


@operator(entry_of(kernels.rms_norm))
def _rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return row_major_like(x)


def rms_norm(x: Tensor, weight: Tensor, eps: float = 1e-6) -> Tensor:
    return _rms_norm(x, weight, eps)
