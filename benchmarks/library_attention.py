"""Attention and its gradients in bfloat16, beside torch's cuDNN back end."""

import contextlib
import functools
import importlib
import inspect
from unittest import mock

import torch
from tile_examples import assert_near
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import cudalang as cl
from cudalang import kernels
from cudalang.kernels.attention import launching
from cudalang.kernels.routing import library_function

CASES = 16
TOKENS, WIDTH = 16_384, 2048  # about batch × length, and heads × dim


BACK_ENDS = {"cuDNN": SDPBackend.CUDNN_ATTENTION, "torch's flash": SDPBackend.FLASH_ATTENTION}


def with_torch(peer, *operands, causal=False):
    with sdpa_kernel(BACK_ENDS[peer]):
        return scaled_dot_product_attention(*operands, is_causal=causal, enable_gqa=True)


def draw(random, dim, causal):
    """Operands as a model has them: transposed from (batch, length, heads, dim)."""
    length, heads, group = 64 * round(2 ** random.uniform(4, 8)), WIDTH // dim, random.choice([1, 4])
    shapes = [
        (round(TOKENS / length), length, count, dim) for count in (heads, heads // group, heads // group)
    ]
    operands = [torch.randn(shape, dtype=torch.bfloat16, device="cuda").transpose(1, 2) for shape in shapes]
    return f"{tuple(operands[0].shape)}, {heads // group} key heads" + ", causal" * causal, operands


def forward(name, operands, causal, peer):
    ours = functools.partial(kernels.attention, *operands, causal)
    theirs = functools.partial(with_torch, peer, *operands, causal=causal)
    return name, ours, {peer: theirs}, lambda: assert_near(ours(), theirs())


def backward(name, operands, causal, peer):
    inputs = [each.requires_grad_() for each in operands]
    outs = kernels.attention(*inputs, causal), with_torch(peer, *inputs, causal=causal)
    d_out = torch.randn_like(outs[1])
    ours, theirs = (functools.partial(torch.autograd.grad, x, inputs, d_out, retain_graph=True) for x in outs)

    def check():
        for own, other in zip(ours(), theirs(), strict=True):
            assert_near(own, other)

    return name, ours, {peer: theirs}, check


def cases(make, random, peer="cuDNN"):
    for at in range(CASES):
        dim, causal = (64, 128)[at // 2 % 2], at % 2 == 1
        yield make(*draw(random, dim, causal), causal, peer)


def as_on_ampere(make, random):
    """The tiles and the PTX of sm_80, assembled for this GPU."""
    with contextlib.ExitStack() as patches:
        patches.enter_context(mock.patch.object(launching.Problem, "is_on_hopper", False))
        for module, name in (launching, "attention_forward"), (launching.backward, "key_gradients"):
            options = {"arch": "sm_80", "gpu_name": "sm_90", "thread_count": lambda tiling: tiling.threads}
            kernel = cl.kernel(inspect.unwrap(getattr(module, name)), **options)
            patches.enter_context(mock.patch.object(module, name, kernel))
        # New entries, since those that have run keep the kernels that they chose.
        operators = importlib.import_module("cudalang.kernels.operators.attention")
        for module, name, wrap in (
            (kernels, "attention", library_function),
            (operators, "attention_gradients", cl.host_entry),
        ):
            patches.enter_context(
                mock.patch.object(module, name, wrap(inspect.unwrap(getattr(module, name))))
            )
        yield from cases(make, random, "torch's flash")


GROUPS = {
    "`attention`": functools.partial(cases, forward),
    "`attention`, backward": functools.partial(cases, backward),
    "`attention` with `mma_sync`": functools.partial(as_on_ampere, forward),
    "`attention` with `mma_sync`, backward": functools.partial(as_on_ampere, backward),
}
