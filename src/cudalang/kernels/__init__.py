"""Fast kernels written in the language. Arrays go in and an array comes out, on a GPU or on the simulator."""

from cudalang.kernels.attention.host import attention, packed_attention
from cudalang.kernels.decoding.host import paged_attention
from cudalang.kernels.grouped.host import grouped_matmul
from cudalang.kernels.matmul.host import linear, matmul
from cudalang.kernels.rows.cross_entropy import cross_entropy
from cudalang.kernels.rows.host import layer_norm, rms_norm, softmax
from cudalang.kernels.rows.rope import rope
from cudalang.kernels.rows.swiglu import swiglu
from cudalang.kernels.scaled.host import scaled_matmul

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
