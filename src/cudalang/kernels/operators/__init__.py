"""The library's functions on torch's tensors, made of operators. Importing this imports torch."""

from cudalang.kernels.operators.attention import attention, packed_attention, paged_attention
from cudalang.kernels.operators.elementwise import rope, swiglu
from cudalang.kernels.operators.grouped import grouped_matmul
from cudalang.kernels.operators.losses import cross_entropy
from cudalang.kernels.operators.matmul import linear, matmul
from cudalang.kernels.operators.rows import layer_norm, rms_norm, softmax
from cudalang.kernels.operators.scaled import scaled_matmul

__all__ = [
    "attention",
    "cross_entropy",
    "grouped_matmul",
    "layer_norm",
    "linear",
    "matmul",
    "packed_attention",
    "paged_attention",
    "rms_norm",
    "rope",
    "scaled_matmul",
    "softmax",
    "swiglu",
]
