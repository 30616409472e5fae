"""Attention for one query of each sequence, beside cuDNN on contiguous keys."""

from functools import partial

import torch
from library_attention import with_torch
from library_matmul import draw
from tile_examples import assert_near

from cudalang import kernels

MOST_TOKENS = 2**20  # in a batch
HEADS = (
    (32, 8, 128),
    (32, 8, 64),
    (64, 8, 128),
    (32, 32, 128),
    (28, 4, 128),
    (16, 2, 128),
)  # and key heads, dim


def contiguous(q, k, v, random):
    return "", partial(kernels.attention, q, k, v)


def paged(q, k, v, random):
    """The pages lie in a random order."""
    (batch, _, keys, _), size = k.shape, random.choice([16, 16, 32, 64, 256])
    order = torch.randperm(batch * keys // size, device="cuda")
    pages = [x.transpose(1, 2).unflatten(1, (-1, size)).flatten(0, 1)[order].contiguous() for x in (k, v)]
    table, lengths = order.argsort().view(batch, -1).int(), torch.full((batch,), keys, device="cuda").int()
    return f", pages of {size}", partial(kernels.paged_attention, q[:, :, 0], *pages, table, lengths)


def case(make, random, heads, key_heads, dim):
    batch, keys = MOST_TOKENS, MOST_TOKENS
    while batch * keys > MOST_TOKENS:
        batch, keys = draw(random, 1, 128, 1), draw(random, 1024, 65536, 256)
    shapes = (heads, 1), (key_heads, keys), (key_heads, keys)
    q, k, v = (torch.randn(batch, *shape, dim, dtype=torch.bfloat16, device="cuda") for shape in shapes)
    (remark, ours), theirs = make(q, k, v, random), partial(with_torch, "cuDNN", q, k, v)
    name = f"{batch} × {keys:,} keys, {heads} and {key_heads} heads of {dim}{remark}"
    return name, ours, {"cuDNN": theirs}, lambda: assert_near(ours().view(q.shape), theirs())


def cases(make, random):
    return (case(make, random, *heads) for heads in HEADS * 5)


GROUPS = {"`attention`, one query": partial(cases, contiguous), "`paged_attention`": partial(cases, paged)}
