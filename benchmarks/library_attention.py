"""Forward attention in bfloat16, beside the faster of torch's cuDNN and flash back ends."""

import itertools
from collections.abc import Iterator
from functools import partial

import torch
from timing import relative_error, time_interleaved
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from cudalang.kernels import attention

TOKENS, WIDTH = 16_384, 2048  # batch × length, and heads × dim
PEERS = {"cuDNN": SDPBackend.CUDNN_ATTENTION, "flash": SDPBackend.FLASH_ATTENTION}


def _with_torch(backend: SDPBackend, *operands: torch.Tensor, causal: bool) -> torch.Tensor:
    with sdpa_kernel(backend):
        return scaled_dot_product_attention(*operands, is_causal=causal)


def _measure_shape(dim: int, causal: bool, length: int) -> tuple[str, str, float, str, float]:
    case = f"attention dim {dim}, length {length}" + ", causal" * causal
    shape = (TOKENS // length, WIDTH // dim, length, dim)
    q, k, v = (torch.randn(shape, dtype=torch.bfloat16, device="cuda") for _ in range(3))
    variants = {
        name: partial(_with_torch, backend, q, k, v, causal=causal) for name, backend in PEERS.items()
    }
    variants["ours"] = partial(attention, q, k, v, causal)
    exact = _with_torch(SDPBackend.EFFICIENT_ATTENTION, q.float(), k.float(), v.float(), causal=causal)
    error = relative_error(variants["ours"](), exact)
    assert error < torch.finfo(q.dtype).eps / 2, f"{case} is off by {error}"
    operations = (2 if causal else 4) * q.numel() * length
    rates = {name: operations / time / 1e12 for name, time in time_interleaved(variants).items()}
    peer = max(PEERS, key=rates.__getitem__)
    return case, "TFLOP/s", rates["ours"], peer, rates[peer]


def measure() -> Iterator[tuple[str, str, float, str, float]]:
    for dim, causal, length in itertools.product((64, 128), (False, True), (2048, 4096, 8192, 16_384)):
        yield _measure_shape(dim, causal, length)
