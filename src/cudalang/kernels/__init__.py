"""Fast kernels written in the language. Arrays go in and an array comes out, on a GPU or on the simulator."""

from cudalang.kernels.attention_host import attention
from cudalang.kernels.gemm import matmul
from cudalang.kernels.rows import rms_norm, softmax

__all__ = ["attention", "matmul", "rms_norm", "softmax"]
