"""What softmax and the norms need to know of a row, and how they scale it.

A summary is a Vector. `summarize` gives that of one thread's pieces, and `merge` that of some lanes'.
"""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass
from typing import Any

import cudalang as cl
from cudalang.kernels.rows.dealing import Piece, RowTiling, start_loading_columns

LOWEST = -3.4028234663852886e38  # the lowest finite float32


@dataclass(frozen=True)
class Softmax:
    """Its summary is a maximum, and the sum of `exp(x - maximum)`."""

    padding = -math.inf
    empty = (LOWEST, 0.0)  # a finite maximum, so that -inf minus it is no NaN
    lookahead = 8  # pieces whose weights are loaded early

    def summarize(self, pieces: Any, held: Any) -> cl.Vector:
        peaks = [cl.float32(values.reduce("max", reassociate=True)) for values in held]
        peak = functools.reduce(cl.maximum, peaks, LOWEST)
        return cl.Vector(peak, sum([_exp(cl.float32(values) - peak).reduce("add") for values in held]))

    def merge(self, summaries: Any, lanes: int) -> cl.Vector:
        highest = functools.reduce(cl.maximum, [each[0] for each in summaries])
        peak = cl.warp_reduce(highest, cl.maximum, width=lanes)
        total = sum([each[1] * _exp(each[0] - peak) for each in summaries])
        return cl.Vector(peak, cl.warp_reduce(total, width=lanes))

    def weights(self, piece: Piece, tiling: RowTiling) -> Any:
        return lambda: None

    def apply(self, values: cl.Vector, weights: Any, own: cl.Vector, whole: cl.Vector) -> Any:
        # If `own` summarises these values, the compiler reuses the exponentials that it took for that.
        return _exp(cl.float32(values) - own[0]) * (_exp(own[0] - whole[0]) * cl.rcp(whole[1], approx=True))


def _exp(x: Any) -> Any:
    # Fusing the caller's subtraction with the scaling by log2(e) would overflow on rows masked with LOWEST.
    return cl.exp(x, approx=True)


@dataclass(frozen=True)
class RmsNorm:
    """Its summary is the sum of squares."""

    weight: Any
    eps: float
    inverse_width: float

    padding = 0.0
    empty = (0.0,)
    lookahead = 8

    def summarize(self, pieces: Any, held: Any) -> cl.Vector:
        return cl.Vector(sum([(cl.float32(values) * cl.float32(values)).reduce("add") for values in held]))

    def merge(self, summaries: Any, lanes: int) -> cl.Vector:
        return cl.Vector(cl.warp_reduce(sum([each[0] for each in summaries]), width=lanes))

    def weights(self, piece: Piece, tiling: RowTiling) -> Any:
        return start_loading_columns(self.weight, piece, tiling, 1.0)

    def apply(self, values: cl.Vector, weights: Any, own: cl.Vector, whole: cl.Vector) -> Any:
        return cl.float32(values) * cl.rsqrt(whole[0] * self.inverse_width + self.eps) * cl.float32(weights)


@dataclass(frozen=True)
class LayerNorm:
    """Its summary is a count, a centre near the mean, and the sums of `x - centre` and of its square.

    The first sum corrects the centre's error, so a mean far from zero costs no accuracy.
    """

    weight: Any
    bias: Any
    eps: float
    inverse_width: float

    padding = 0.0
    empty = (0.0, 0.0, 0.0, 0.0)
    lookahead = 2

    def summarize(self, pieces: Any, held: Any) -> cl.Vector:
        counts = [cl.where(piece.exists, cl.float32(piece.length), 0.0) for piece in pieces]
        # The centre of eight vectors comes from two, or all would stay in registers as float32. If a
        # thread has any elements, some are in the sample.
        taken = 2 if sum([piece.length > 1 for piece in pieces]) > 4 else 4
        sample = [i for i, piece in enumerate(pieces) if i < taken or piece.length == 1]
        centre = _mean(
            sum([cl.float32(held[i]).reduce("add") for i in sample]), sum([counts[i] for i in sample])
        )
        offsets = [centred(values, centre, piece) for piece, values in zip(pieces, held, strict=True)]
        first = sum([each.reduce("add") for each in offsets])
        return cl.Vector(sum(counts), centre, first, sum([(each * each).reduce("add") for each in offsets]))

    def merge(self, summaries: Any, lanes: int) -> cl.Vector:
        count = cl.warp_reduce(sum([each[0] for each in summaries]), width=lanes)
        total = cl.warp_reduce(sum([each[0] * each[1] + each[2] for each in summaries]), width=lanes)
        centre = _mean(total, count)
        first = second = cl.float32(0)
        for own_count, own_centre, own_first, own_second in summaries:
            shift = own_centre - centre
            moved = own_first + own_count * shift
            first, second = first + moved, second + own_second + shift * (own_first + moved)
        return cl.Vector(count, centre, *[cl.warp_reduce(each, width=lanes) for each in (first, second)])

    def weights(self, piece: Piece, tiling: RowTiling) -> Any:
        gain = start_loading_columns(self.weight, piece, tiling, 1.0)
        shift = start_loading_columns(self.bias, piece, tiling, 0.0)
        return lambda: (cl.float32(gain()), cl.float32(shift()))

    def apply(self, values: cl.Vector, weights: Any, own: cl.Vector, whole: cl.Vector) -> Any:
        rest = whole[2] * self.inverse_width
        scale = inverse_deviation(rest, whole[3] * self.inverse_width, self.eps)
        return ((cl.float32(values) - whole[1]) * scale - rest * scale) * weights[0] + weights[1]


def _mean(total: Any, count: Any) -> Any:
    return total * cl.rcp(cl.maximum(count, 1.0), approx=True)


def centred(values: Any, centre: Any, piece: Piece) -> Any:
    """`values - centre`, except that the zeros of a piece beyond the row stay zeros."""
    return cl.float32(values) - cl.where(piece.exists, centre, 0.0)


def inverse_deviation(mean: Any, mean_square: Any, eps: float) -> Any:
    variance = mean_square - mean * mean
    return cl.rsqrt(cl.where(variance < 0, 0.0, variance) + eps)  # unlike a maximum, this keeps a NaN
