"""The online softmax of attention, on the two rows that a thread holds of a `wgmma` accumulator."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import cudalang as cl

_LARGEST_WEIGHT = 2.0**15  # float16 holds it
_ROUNDER = 1.5 * 2**23


@dataclass(frozen=True)
class Softmax:
    """Each row's weights are `2 ** (score * scale - shift)`, and `total` is this thread's share of their sum.

    Any shift gives the same answer, provided that the weights stay in range. So it is the row's maximum
    at some earlier block, and is raised only when a weight would be too large.
    """

    scale: Any
    shift: Any
    total: Any

    def weigh(self, scores: Any, dtype: cl.DType, emulated: int = 0) -> tuple[Any, Any]:
        """The weights of a block, as operand A of a `wgmma`, and their sums."""
        weights = self.powers(scores)
        return weights.astype(dtype), _by_row(weights, "add")

    def powers(self, scores: Any, emulated: int = 0) -> Any:
        powers = cl.fma(scores, self.scale, per_element(-self.shift, len(scores)))
        return cl.Vector(
            *(
                _exp2(x) if emulated and i % emulated == emulated - 1 else cl.exp2(x, flush_to_zero=True)
                for i, x in enumerate(powers)
            )
        )

    def raised_to(self, scores: Any) -> tuple[Softmax, Any]:
        """With shifts that cover these scores; and the factors by which that shrinks earlier weights."""
        shift = cl.maximum(self.shift, _across_lanes(_by_row(scores, "max"), cl.maximum) * self.scale)
        shrink = cl.exp2(self.shift - shift, flush_to_zero=True)
        return Softmax(self.scale, shift, self.total * shrink), shrink

    def plus(self, sums: Any) -> Softmax:
        return Softmax(self.scale, self.shift, self.total + sums)

    def normalizers(self) -> Any:
        return cl.rcp(_across_lanes(self.total, cl.add), approx=True)


def _exp2(x: Any) -> Any:
    x = cl.minimum(cl.maximum(x, -126.0, propagate_nan=True), 126.0, propagate_nan=True)
    whole = x + _ROUNDER
    f = x - (whole - _ROUNDER)
    p = cl.fma(cl.fma(cl.fma(f, 0.0551716, 0.2426111), f, 0.6932610), f, 0.9999281)
    return cl.bitcast(cl.bitcast(p, cl.int32) + (cl.bitcast(whole, cl.int32) << 23), cl.float32)


def start_softmax(scale: Any) -> Softmax:
    return Softmax(scale, cl.Vector.fill(-3e38, 2), cl.Vector.fill(0.0, 2))


def too_large(sums: Any) -> Any:
    """Whether any weight in the warp may be."""
    return cl.vote_any_sync(cl.maximum(sums[0], sums[1]) > _LARGEST_WEIGHT)


def masked(scores: Any, visible: Any) -> Any:
    """Hide all but the first `visible` columns of each row."""
    limits = visible - 2 * (cl.lane_index() % 4)
    return cl.Vector(
        *(cl.where(i // 4 * 8 + i % 2 < limits[i // 2 % 2], x, -math.inf) for i, x in enumerate(scores))
    )


def per_element(rows: Any, length: int) -> Any:
    return cl.Vector(*(rows[i // 2 % 2] for i in cl.static_iter(range(length))))


def _by_row(values: Any, op: str) -> Any:
    combine = cl.add if op == "add" else cl.maximum
    return cl.Vector(
        *(combine(fold(combine, values[at::4]), fold(combine, values[at + 1 :: 4])) for at in (0, 2))
    )


def fold(combine: Any, values: Any) -> Any:
    total = values[0]
    for value in values[1:]:
        total = combine(total, value)
    return total


def _across_lanes(values: Any, combine: Callable[[Any, Any], Any]) -> Any:
    for distance in (1, 2):
        values = combine(values, cl.shfl_xor_sync(values, distance))
    return values
