"""The library's functions on torch's tensors, made of operators. Importing this imports torch."""

from cudalang.kernels.operators.attention import attention, packed_attention
from cudalang.kernels.operators.elementwise import rope, swiglu
from cudalang.kernels.operators.losses import cross_entropy
from cudalang.kernels.operators.matmul import linear, matmul
from cudalang.kernels.operators.rows import layer_norm, rms_norm, softmax

__all__ = [
    "attention",
    "cross_entropy",
    "layer_norm",
    "linear",
    "matmul",
    "packed_attention",
    "rms_norm",
    "rope",
    "softmax",
    "swiglu",
]
