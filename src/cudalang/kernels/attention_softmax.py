"""The online softmax of attention, on the two rows that a thread holds of a `wgmma` accumulator."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import cudalang as cl

_LARGEST_SUM = 2.0**15  # float16 holds any weight that is part of it
_LOWEST_SHIFT = -3e38  # finite, so that it can be taken from a score of minus infinity


@dataclass(frozen=True)
class Softmax:
    """A row's weights are `2 ** (score * scale - shift)`, and `total` is this thread's share of their sum.

    Any shift gives the same answer, provided that the weights stay in range. So it is the row's maximum
    as of some earlier block, and most blocks need no maximum, no shuffle and no rescaling.
    """

    scale: Any
    shift: Any
    total: Any

    def weigh(self, scores: Any, dtype: cl.DType) -> tuple[Softmax, Any]:
        """The weights of a block that the shifts cover, as operand A."""
        weights, sums = self._weights(scores, dtype)
        return Softmax(self.scale, self.shift, self.total + sums), weights

    def update(self, scores: Any, output: Any, dtype: cl.DType) -> tuple[Softmax, Any, Any]:
        """The weights of any block, and the output so far on their scale."""
        shift, total = self.shift, self.total
        weights, sums = self._weights(scores, dtype)
        if cl.vote_any_sync(cl.maximum(sums[0], sums[1]) > _LARGEST_SUM):
            shift = cl.maximum(shift, _peaks(scores) * self.scale)
            shrink = cl.exp2(self.shift - shift, flush_to_zero=True)
            total, output = total * shrink, output * per_element(shrink, len(output))
            weights, sums = Softmax(self.scale, shift, total)._weights(scores, dtype)
        return Softmax(self.scale, shift, total + sums), weights, output

    def normalizers(self) -> Any:
        return cl.rcp(_across_lanes(self.total, cl.add), approx=True)

    def _weights(self, scores: Any, dtype: cl.DType) -> tuple[Any, Any]:
        powers = cl.fma(scores, self.scale, per_element(-self.shift, len(scores)))
        weights = cl.exp2(powers, flush_to_zero=True)
        return weights.astype(dtype), _by_row(weights, cl.add)


def start_softmax(scale: Any, scores: Any) -> Softmax:
    """With shifts that cover these scores, which it has yet to weigh."""
    return Softmax(scale, cl.maximum(_peaks(scores) * scale, _LOWEST_SHIFT), cl.Vector.fill(0.0, 2))


def masked(scores: Any, visible: Any) -> Any:
    """Hide all but the first `visible` columns of each row."""
    limits = visible - 2 * (cl.lane_index() % 4)
    return cl.Vector(
        *(cl.where(i // 4 * 8 + i % 2 < limits[i // 2 % 2], x, -math.inf) for i, x in enumerate(scores))
    )


def per_element(rows: Any, length: int) -> Any:
    return cl.Vector(*(rows[i // 2 % 2] for i in cl.static_iter(range(length))))


def _peaks(scores: Any) -> Any:
    return _across_lanes(_by_row(scores, cl.maximum), cl.maximum)


def _by_row(values: Any, combine: Callable[[Any, Any], Any]) -> Any:
    """In four independent chains, which hide each other's latency."""
    a, b, c, d = (functools.reduce(combine, values[at::4]) for at in (0, 1, 2, 3))
    return cl.Vector(combine(a, b), combine(c, d))


def _across_lanes(values: Any, combine: Callable[[Any, Any], Any]) -> Any:
    for distance in (1, 2):
        values = combine(values, cl.shfl_xor_sync(values, distance))
    return values
