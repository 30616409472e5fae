"""The library's functions on torch's tensors, made of operators. Importing this imports torch."""

from cudalang.kernels.operators.attention import attention, packed_attention
from cudalang.kernels.operators.matmul import linear, matmul
from cudalang.kernels.operators.rows import rms_norm, softmax

__all__ = ["attention", "linear", "matmul", "packed_attention", "rms_norm", "softmax"]
