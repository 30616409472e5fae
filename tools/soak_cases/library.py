"""Draws cases of the library's functions."""

from random import Random

import torch

from cudalang import kernels
from soak_cases import Case, normal, size

HALVES = (torch.bfloat16, torch.float16)


def attention_of(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, causal: bool) -> Case:
    """Arrays are (batch, length, heads, dim). Such a result is slow to store, so warps drift apart."""
    operands = [each.transpose(1, 2) for each in (q, k, v)]

    def launch(out: torch.Tensor) -> None:
        kernels.attention(*operands, causal, out=out.transpose(1, 2))

    return Case(f"q {tuple(q.shape)}, k {tuple(k.shape)}, {q.dtype}, {causal=}", launch, q.shape, q.dtype)


def long_causal_attention(random: Random) -> Case:
    """Many tiles for each block, in most of which a warpgroup skips a block of keys."""
    q, k, v = normal(3, 8, 3072, 20, 64, dtype=torch.bfloat16)
    return attention_of(q, k, v, True)


def attention(random: Random, dims: tuple[int, ...] = (64, 128), causal: bool | None = None) -> Case:
    batch, key_heads, queries = size(random, 6), size(random, 10), size(random, 3000)
    dim, dtype, keys = (
        random.choice(dims),
        random.choice(HALVES),
        random.choice([queries, size(random, 3000)]),
    )
    q = normal(batch, queries, key_heads * size(random, 3), dim, dtype=dtype)
    k, v = normal(2, batch, keys, key_heads, dim, dtype=dtype)
    return attention_of(q * random.choice([1, 8]), k, v, random.random() < 0.5 if causal is None else causal)
