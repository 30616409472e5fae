"""Attention and its gradients in bfloat16, beside torch's cuDNN back end."""

import functools

import torch
from tile_examples import assert_near
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from cudalang.kernels import attention

CASES = 16
TOKENS, WIDTH = 16_384, 2048  # about batch × length, and heads × dim


def with_cudnn(*operands, causal):
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        return scaled_dot_product_attention(*operands, is_causal=causal, enable_gqa=True)


def draw(random, dim, causal):
    """Operands as a model has them: transposed from (batch, length, heads, dim)."""
    length, heads, group = 64 * round(2 ** random.uniform(4, 8)), WIDTH // dim, random.choice([1, 4])
    shapes = [
        (round(TOKENS / length), length, count, dim) for count in (heads, heads // group, heads // group)
    ]
    operands = [torch.randn(shape, dtype=torch.bfloat16, device="cuda").transpose(1, 2) for shape in shapes]
    return f"{tuple(operands[0].shape)}, {heads // group} key heads" + ", causal" * causal, operands


def forward(name, operands, causal):
    ours, theirs = (functools.partial(each, *operands, causal=causal) for each in (attention, with_cudnn))
    return name, ours, {"cuDNN": theirs}, lambda: assert_near(ours(), theirs())


def backward(name, operands, causal):
    inputs = [each.requires_grad_() for each in operands]
    outs = [each(*inputs, causal=causal) for each in (attention, with_cudnn)]
    d_out = torch.randn_like(outs[1])
    ours, theirs = (functools.partial(torch.autograd.grad, x, inputs, d_out, retain_graph=True) for x in outs)

    def check():
        for own, other in zip(ours(), theirs(), strict=True):
            assert_near(own, other)

    return name, ours, {"cuDNN": theirs}, check


def cases(make, random):
    for at in range(CASES):
        dim, causal = (64, 128)[at // 2 % 2], at % 2 == 1
        yield make(*draw(random, dim, causal), causal)


GROUPS = {
    "`attention`": functools.partial(cases, forward),
    "`attention`, backward": functools.partial(cases, backward),
}
