"""The online softmax of attention, on the two rows that a thread holds of a `wgmma` accumulator."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import cudalang as cl
from cudalang.layouts.fragments import Layout
from cudalang.layouts.mma import MMA_SHAPES, WARP_ROWS
from cudalang.tile.device.softmax import LOWEST_PEAK

_LARGEST_SUM = 2.0**15  # float16 holds any weight that is part of it
_LARGEST_SHIFT = 2.0**10  # its rounding error changes a weight far less than float16's does


@dataclass(frozen=True)
class Softmax:
    """A row's weights are `2 ** ((score - peak) * scale)`, and `total` is this thread's share of their sum.

    Any peak gives the same answer, provided that the weights stay in range. So it is the row's maximum as of
    some earlier block, and most blocks need no maximum, no shuffle and no rescaling. They also save the
    subtraction, by adding a `shift` of `-peak * scale` to the product.
    """

    scale: Any
    peak: Any
    shift: Any
    total: Any

    @staticmethod
    def of(scale: Any, peak: Any, total: Any) -> Softmax:
        """A shift too large to be accurate becomes infinite, so that `try_weighing` always fails."""
        shift = -peak * scale
        return Softmax(scale, peak, cl.where(abs(shift) < _LARGEST_SHIFT, shift, math.inf), total)

    def weigh(self, scores: Any, dtype: cl.DType) -> tuple[Softmax, Any]:
        """The weights of a block that the peaks cover, as operand A."""
        weights, sums = _weights((scores - per_element(self.peak, len(scores))) * self.scale, dtype)
        return self._adding(sums), weights

    def try_weighing(self, scores: Any, dtype: cl.DType) -> tuple[Softmax, Any, Any]:
        """The weights of any block, and whether the warp's are in range. If not, they are not counted."""
        weights, sums = _weights(cl.fma(scores, self.scale, per_element(self.shift, len(scores))), dtype)
        in_range = cl.vote_all_sync(sums[0] + sums[1] <= _LARGEST_SUM)
        return self._adding(cl.where(in_range, sums, 0.0)), weights, in_range

    def covering(self, scores: Any, output: Any) -> tuple[Softmax, Any]:
        """With peaks that cover these scores too; and the output so far on their scale."""
        peak = cl.maximum(self.peak, _peaks(scores))
        shrink = cl.exp2((self.peak - peak) * self.scale, flush_to_zero=True)
        return Softmax.of(self.scale, peak, self.total * shrink), output * per_element(shrink, len(output))

    def normalizers(self) -> Any:
        return cl.rcp(_across_lanes(self.total, cl.add), approx=True)

    def logarithms(self) -> Any:
        """The natural logarithm of each row's sum, with the peak put back."""
        return (self.peak * self.scale + cl.log2(_across_lanes(self.total, cl.add), approx=True)) * math.log(
            2
        )

    def _adding(self, sums: Any) -> Softmax:
        return Softmax(self.scale, self.peak, self.shift, self.total + sums)


def start_softmax(scale: Any, scores: Any) -> Softmax:
    """With peaks that cover these scores, which it has yet to weigh."""
    return Softmax.of(scale, cl.maximum(_peaks(scores), LOWEST_PEAK), cl.Vector.fill(0.0, 2))


def _weights(powers: Any, dtype: cl.DType) -> tuple[Any, Any]:
    """And their sums by row."""
    weights = cl.exp2(powers, flush_to_zero=True)
    return weights.astype(dtype), _by_row(weights, cl.add)


@cl.static_def
def _layout(length: int) -> Layout:
    """Return the layout of one warp's rows of an accumulator, of which each thread holds `length` values."""
    return MMA_SHAPES["mma_sync", cl.float16].accumulator((WARP_ROWS, 2 * length))  # wgmma stacks four


def masked(scores: Any, visible: Any) -> Any:
    """Hide all but the first `visible` columns of each row."""
    layout = _layout(len(scores))
    limits = per_element(visible - layout.first_element(cl.lane_index())[1], len(scores))
    elements = zip(scores, layout.offsets(), limits, strict=True)
    return cl.Vector(*(cl.where(column < limit, x, -math.inf) for x, (_, column), limit in elements))


def per_element(rows: Any, length: int) -> Any:
    """Repeat the values of this thread's two rows, so that they line up with an accumulator's elements."""
    return cl.Vector(*(rows[1 if row else 0] for row, _ in _layout(length).offsets()))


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
