"""Fast kernels written in the language. Arrays go in and an array comes out, on a GPU or on the simulator."""

from cudalang.kernels.attention.host import attention
from cudalang.kernels.matmul.host import linear, matmul
from cudalang.kernels.rows.host import rms_norm, softmax

__all__ = ["attention", "linear", "matmul", "rms_norm", "softmax"]
