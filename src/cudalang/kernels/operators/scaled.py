"""The operators of `scaled_matmul`."""

from __future__ import annotations

import torch
from torch import Tensor

from cudalang import kernels
from cudalang.kernels.operators.defining import checked, operator, row_major_like
from cudalang.kernels.operators.matmul import refuse_fp8_gradients
from cudalang.kernels.routing import entry_of
from cudalang.kernels.scaled.host import scale_gradients


@operator(scale_gradients)
def _scale_gradients(
    a: Tensor, b: Tensor, a_scales: Tensor, b_scales: Tensor, grad: Tensor
) -> tuple[Tensor, Tensor]:
    return row_major_like(a_scales), row_major_like(b_scales)


def _gradients(
    a: Tensor, b: Tensor, a_scales: Tensor, b_scales: Tensor, grad: Tensor
) -> tuple[Tensor | None, ...]:
    refuse_fp8_gradients("scaled_matmul", a=a, b=b)
    return None, None, *_scale_gradients(a, b, a_scales, b_scales, grad)


@operator(entry_of(kernels.scaled_matmul), _gradients)
def _scaled_matmul(a: Tensor, b: Tensor, a_scales: Tensor, b_scales: Tensor) -> Tensor:
    return a.new_empty((a.shape[0], b.shape[-1]), dtype=torch.bfloat16)


@checked
def scaled_matmul(a: Tensor, b: Tensor, a_scales: Tensor, b_scales: Tensor) -> Tensor:
    return _scaled_matmul(a, b, a_scales, b_scales)
