"""The row functions beside a copy of as many bytes as they must move, and their gradients beside torch's."""

import math
from collections.abc import Callable
from functools import partial
from random import Random
from typing import NamedTuple

import torch
from timing import relative_error
from torch._functorch import config as autograd_config
from torch.nn import functional

from cudalang import kernels

DEVICE = "cuda"
COPIED_BYTES = 1 << 27  # in the first operand; over twice an H100's L2 cache
TOKENS = (4096, 8192, 16_384)
VOCABULARIES = (32_000, 50_257, 128_256)
HEADS, HEAD_DIM = 32, 128


def normal(*shape, dtype):
    return torch.randn(shape, dtype=dtype, device=DEVICE, requires_grad=True)


def with_vectors(count):
    return lambda rows, width, dtype: (
        normal(rows, width, dtype=dtype),
        *(normal(width, dtype=dtype) for _ in range(count)),
    )


def with_targets(rows, width, dtype):
    return normal(rows, width, dtype=dtype), torch.randint(width, (rows,), device=DEVICE)


def halves(rows, width, dtype):
    return normal(rows, 2 * width, dtype=dtype).chunk(2, -1)


def with_angles(rows, width, dtype):
    angles = normal(rows, HEAD_DIM, dtype=dtype).detach()
    return (
        normal(1, rows, width // HEAD_DIM, HEAD_DIM, dtype=dtype).transpose(1, 2),
        angles.cos(),
        angles.sin(),
    )


def torch_rope(x, cos, sin):
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat((-second, first), -1) * sin


def torch_cross_entropy(logits, targets):
    return functional.cross_entropy(logits.to(torch.promote_types(logits.dtype, torch.float32)), targets)


class Function(NamedTuple):
    torchs: Callable
    operands: Callable  # of the rows, the width and the type
    forward_passes: int  # over an array as large as the first operand
    backward_passes: int


FUNCTIONS = {
    "softmax": Function(lambda x: x.softmax(-1), with_vectors(0), 2, 3),
    "rms_norm": Function(lambda x, w: functional.rms_norm(x, w.shape, w, 1e-6), with_vectors(1), 2, 3),
    "layer_norm": Function(lambda x, w, b: functional.layer_norm(x, w.shape, w, b), with_vectors(2), 2, 3),
    "cross_entropy": Function(torch_cross_entropy, with_targets, 1, 2),
    "swiglu": Function(lambda gate, up: functional.silu(gate) * up, halves, 3, 5),
    "rope": Function(torch_rope, with_angles, 2, 2),
}


def backward_of(result, operands, grad):
    return partial(
        torch.autograd.grad, result, [x for x in operands if x.requires_grad], grad, retain_graph=True
    )


def check(name, operands, work, grad=None):
    """Compare the result with float64's, or the gradients if there is a `grad`."""
    exact = [
        x.detach().double().requires_grad_(x.requires_grad) if x.is_floating_point() else x for x in operands
    ]
    expected = FUNCTIONS[name].torchs(*exact)
    pairs = (
        [(work(), expected)]
        if grad is None
        else zip(work(), backward_of(expected, exact, grad.double())(), strict=True)
    )
    for result, reference in pairs:
        rounding = relative_error(reference.to(result.dtype), reference)  # no result can do better
        # Softmax's gradient starts from its rounded result, as in torch.
        limit = rounding * (3 if name == "softmax" and grad is not None else 1) + 2e-6
        assert (error := relative_error(result, reference)) < limit, f"{name} is off by {error}"


def title(name, rows, width, dtype):
    return f"{name}, {rows} × {width}, {str(dtype).removeprefix('torch.')}"


def norm_shapes(random: Random):
    """Widths and types: narrow, usual, odd, wide, and one in float32."""
    yield 128 * random.randint(4, 12), torch.bfloat16
    yield 1024 * random.randint(2, 8), torch.bfloat16
    yield 2 * random.randint(256, 4096) + 1, torch.bfloat16
    yield 512 * random.randint(17, 32), torch.float16
    yield 256 * random.randint(2, 32), torch.float32


def shapes(name, random: Random):
    vocabularies = [(width, torch.bfloat16) for width in VOCABULARIES]
    special = {
        "cross_entropy": [*vocabularies, (random.randint(1000, 60_000), torch.float32)],
        "swiglu": [(256 * random.randint(8, 64), dtype) for dtype in (torch.bfloat16, torch.float32)],
        "rope": [(HEAD_DIM * heads, torch.bfloat16) for heads in (HEADS // 4, HEADS)],
        "softmax": [*norm_shapes(random), *vocabularies[1:]],
    }
    return special.get(name) or list(norm_shapes(random))


def beside_a_copy(random: Random, backward: bool):
    source, target = torch.empty(2, 3 * COPIED_BYTES, dtype=torch.uint8, device=DEVICE)
    for name, function in FUNCTIONS.items():
        for width, dtype in shapes(name, random):
            rows = max(COPIED_BYTES // dtype.itemsize // width, 1)
            operands, grad = function.operands(rows, width, dtype), None
            if backward:
                result = getattr(kernels, name)(*operands)
                work = backward_of(result, operands, grad := torch.randn_like(result))
            else:
                work = partial(getattr(kernels, name), *(each.detach() for each in operands))
            passes = function.backward_passes if backward else function.forward_passes
            size = 16 * math.ceil(passes * rows * width * dtype.itemsize / 32)
            peers = {"a copy": partial(target[:size].copy_, source[:size])}
            yield title(name, rows, width, dtype), work, peers, partial(check, name, operands, work, grad)


def beside_torch_compile(random: Random, name: str):
    # With donated buffers, a compiled backward pass can run only once.
    with autograd_config.patch(donated_buffer=False):
        for width, dtype in shapes(name, random):
            rows = random.choice([each for each in TOKENS if each * width <= 1 << 29] or TOKENS[:1])
            operands = FUNCTIONS[name].operands(rows, width, dtype)
            torch.compiler.reset()  # or the shapes would count toward the limit on recompilations
            ours = getattr(kernels, name)(*operands)
            theirs = torch.compile(FUNCTIONS[name].torchs, dynamic=False, fullgraph=True)(*operands)
            work = backward_of(ours, operands, grad := torch.randn_like(ours))
            peers = {"torch.compile": backward_of(theirs, operands, grad)}
            yield title(name, rows, width, dtype), work, peers, partial(check, name, operands, work, grad)


GROUPS = {
    "rows, forward": partial(beside_a_copy, backward=False),
    "rows, backward": partial(beside_a_copy, backward=True),
    **{
        f"{name}, backward": partial(beside_torch_compile, name=name)
        for name in ("rms_norm", "layer_norm", "cross_entropy")
    },
}
