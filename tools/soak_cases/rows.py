"""Draws cases of the row functions and of their gradients."""

from collections.abc import Callable
from functools import partial
from random import Random

import torch

from cudalang import kernels
from cudalang.kernels.rows import host
from cudalang.kernels.rows.cross_entropy import cross_entropy_gradient, losses_and_records
from cudalang.kernels.rows.rope import rope_gradient
from cudalang.kernels.rows.swiglu import swiglu_gradients
from soak_cases import Case, normal, size

FLOATS = (torch.bfloat16, torch.float16, torch.float32)
ELEMENTS = 1 << 25  # in an operand, at most


def matrix(random: Random, narrowest: int = 4, widest: int = 20) -> torch.Tensor:
    """Its width lies between these powers of two, and is a multiple of 8 half of the time."""
    multiple = random.choice([1, 8])
    width = round(2 ** random.uniform(narrowest, widest) / multiple) * multiple
    return normal(size(random, max(ELEMENTS // width, 1)), width, dtype=random.choice(FLOATS))


def like(x: torch.Tensor, launch: Callable[[torch.Tensor], object]) -> Case:
    return Case(f"{tuple(x.shape)}, {x.dtype}", launch, x.shape, x.dtype)


def joined(x: torch.Tensor, compute: Callable[[], tuple[torch.Tensor, ...]]) -> Case:
    """For an entry that allocates its results: their bytes, one after another."""

    def launch(out: torch.Tensor | None) -> torch.Tensor:
        return torch.cat([each.flatten().view(torch.uint8) for each in compute()], out=out)

    return Case(f"{tuple(x.shape)}, {x.dtype}", launch, launch(None).shape, torch.uint8)


def forward(random: Random, function: Callable[..., object], vectors: int) -> Case:
    x = matrix(random)
    weights = [normal(x.shape[1], dtype=x.dtype) for _ in range(vectors)]
    return like(x, lambda out: function(x, *weights, out=out))


def softmax_gradient(random: Random) -> Case:
    result = kernels.softmax(matrix(random, widest=17))
    grad = torch.randn_like(result)
    return joined(result, lambda: (host.softmax_gradient(grad, result, -1),))


def norm_gradients(random: Random, centred: bool) -> Case:
    x = matrix(random, 6, 15)
    grad, weight = torch.randn_like(x), normal(x.shape[1], dtype=random.choice([x.dtype, torch.float32]))
    return joined(
        x, lambda: host.norm_gradients(grad, x, weight, weight if centred else None, 1e-5, centred, True)
    )


def cross_entropy(random: Random) -> Case:
    logits, grad, reduction = matrix(random, 8, 18), torch.ones(()), random.choice(["mean", "sum", "none"])
    targets = torch.randint(-1, logits.shape[1], logits.shape[:1])

    def compute() -> tuple[torch.Tensor, ...]:
        loss, records = losses_and_records(logits, targets, -1, reduction)
        return loss, cross_entropy_gradient(grad, logits, records)

    return joined(logits, compute)


def swiglu(random: Random) -> Case:
    gate = matrix(random, widest=15)
    up, grad = normal(2, *gate.shape, dtype=gate.dtype)
    return joined(gate, lambda: (kernels.swiglu(gate, up), *swiglu_gradients(grad, gate, up)))


def rope(random: Random) -> Case:
    length, dim, dtype = size(random, 2000), random.choice([20, 64, 128]), random.choice(FLOATS)
    x = normal(size(random, 3), length, size(random, 16), dim, dtype=dtype).transpose(1, 2)
    cos, sin = normal(2, length, dim, dtype=dtype)
    return joined(x, lambda: (kernels.rope(x, cos, sin), rope_gradient(x, cos, sin)))


# Each subject's way to draw a case, its share of the launches and its number of shapes.
SUBJECTS = {
    "softmax": (partial(forward, function=kernels.softmax, vectors=0), 0.04, 6),
    "softmax, gradient": (softmax_gradient, 0.01, 3),
    "rms_norm": (partial(forward, function=kernels.rms_norm, vectors=1), 0.04, 6),
    "rms_norm, gradients": (partial(norm_gradients, centred=False), 0.02, 5),
    "layer_norm": (partial(forward, function=kernels.layer_norm, vectors=2), 0.02, 5),
    "layer_norm, gradients": (partial(norm_gradients, centred=True), 0.02, 5),
    "cross_entropy": (cross_entropy, 0.02, 4),
    "swiglu": (swiglu, 0.005, 2),
    "rope": (rope, 0.005, 2),
}
