"""The formulas for the gradients of softmax and the norms.

`summarize` gets a function `total(terms, turn)`, which adds up the Vectors `terms(piece, x, scaled)` over a
row. There `scaled` is the incoming gradient times the weight, and `turn` counts the calls. `apply` gives a
piece of the row's gradient, and that piece's share of the weight's and the bias's.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import cudalang as cl
from cudalang.kernels.rows.dealing import Piece
from cudalang.kernels.rows.summaries import centred, inverse_deviation

MAX_TURNS = 2
MAX_TERMS = 4


def _sums(*vectors: Any) -> cl.Vector:
    return cl.Vector(*[each.reduce("add") for each in vectors])


@dataclass(frozen=True)
class SoftmaxGradient:
    """Its `x` is the result of the softmax."""

    weight = None

    def summarize(self, total: Any) -> Any:
        return total(lambda piece, x, scaled: _sums(x * scaled), 0)[0]

    def apply(self, x: Any, grad: Any, scaled: Any, summary: Any) -> Any:
        return x * (grad - summary), []


@dataclass(frozen=True)
class RmsNormGradient:
    """It measures the row again, which costs no memory traffic, so the forward pass saves nothing."""

    weight: Any
    eps: float
    inverse_width: float
    by_weight: cl.Constant[bool]
    by_bias: cl.Constant[bool]

    def summarize(self, total: Any) -> Any:
        square, product = total(lambda piece, x, scaled: _sums(x * x, x * scaled), 0) * self.inverse_width
        scale = cl.rsqrt(square + self.eps)
        return scale, product * scale

    def apply(self, x: Any, grad: Any, scaled: Any, summary: Any) -> Any:
        scale, slope = summary
        normal = x * scale
        return (scaled - normal * slope) * scale, self.shares(grad, normal)

    def shares(self, grad: Any, normal: Any) -> Any:
        return [grad * normal] * self.by_weight + [grad] * self.by_bias


@dataclass(frozen=True)
class LayerNormGradient(RmsNormGradient):
    def summarize(self, total: Any) -> Any:
        centre = total(lambda piece, x, scaled: _sums(x), 0)[0] * self.inverse_width

        def terms(piece: Piece, x: Any, scaled: Any) -> cl.Vector:
            offsets = centred(x, centre, piece)
            return _sums(offsets, offsets * offsets, scaled, offsets * scaled)

        rest, square, shift, product = total(terms, 1) * self.inverse_width  # `rest` is the centre's error
        scale = inverse_deviation(rest, square, self.eps)
        return centre, rest * scale, scale, shift, (product - rest * shift) * scale

    def apply(self, x: Any, grad: Any, scaled: Any, summary: Any) -> Any:
        centre, rest, scale, shift, slope = summary
        normal = (x - centre) * scale - rest
        return (scaled - shift - normal * slope) * scale, self.shares(grad, normal)
