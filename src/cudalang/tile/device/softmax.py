"""One step of an online softmax.

Any peak gives the same softmax, provided that the weights stay in range. So a warp that holds whole rows
first tries the peaks that it has, and most steps need no maximum, no subtraction and no rescaling.
"""

from __future__ import annotations

import math
from typing import Any

import cudalang as cl
from cudalang.layouts.fragments import Layout
from cudalang.layouts.matrices import LANE_BITS, is_padded, thread_bits
from cudalang.tile.device import conversions, reductions
from cudalang.tile.recording.buffers import Team

_LOG2_E = math.log2(math.e)
_LARGEST_SUM = 2.0**15  # float16 holds any weight that is part of it
_LARGEST_SHIFT = 2.0**10  # its rounding error changes a weight far less than float16's does
LOWEST_PEAK = -3.4028234663852886e38  # finite, so that it can be taken from a score of minus infinity
_ROWS = (0,)
_ADD, _MAX = cl.VectorReduction.add, cl.VectorReduction.max


@cl.static_def
def has_rows_in_warps(layout: Layout) -> bool:
    lanes, warps = thread_bits(layout)
    return len(lanes) == LANE_BITS and all(digit.axis != 1 for digit in warps) and not is_padded(layout)


@cl.static_def
def along_rows(values: Any, layout: Layout) -> Any:
    """Repeat the value of each of this thread's rows, to line up with the registers of `layout`."""
    return conversions.gather(values, layout.projected(_ROWS), [offset[:1] for offset in layout.offsets()])


def weigh(team: Team, scores: Any, layout: Layout, scale: Any, peak: Any, dtype: Any) -> tuple[Any, ...]:
    """Return the weights, this thread's sums of them, the peak, whether it may have risen, and the fading."""
    if has_rows_in_warps(layout):
        shift = peak * -_LOG2_E
        if cl.vote_all_sync(_all(abs(shift) < _LARGEST_SHIFT)):
            powers = cl.fma(scores, scale * _LOG2_E, along_rows(shift, layout))
            weights, sums = _weights(team, powers, layout, dtype)
            if cl.vote_all_sync(_all(sums <= min(_LARGEST_SUM, dtype.format.largest))):
                return weights, sums, peak, False, cl.Vector.fill(1.0, len(peak))
    scaled = cl.mul(
        scores, scale, rounding_mode="RN"
    )  # if fused with the subtraction, it could pass the peak
    highest = reductions.reduce_registers(team, scaled, layout, _MAX, False, _ROWS)
    higher = cl.maximum(cl.maximum(peak, highest), LOWEST_PEAK)
    weights, sums = _weights(team, (scaled - along_rows(higher, layout)) * _LOG2_E, layout, dtype)
    fading = cl.exp2((peak - higher) * _LOG2_E, flush_to_zero=True)
    return weights, sums, higher, True, fading


def _all(tests: Any) -> Any:
    return tests.reduce("bitwise_and")


def _weights(team: Team, powers: Any, layout: Layout, dtype: cl.DType) -> tuple[Any, Any]:
    """And this thread's share of their sums."""
    weights = cl.exp2(powers, flush_to_zero=True)
    return weights.astype(dtype), reductions.within_thread(team, weights, layout, _ADD, False, _ROWS)


def split(team: Team, total: Any, layout: Layout) -> Any:
    """Give all of each row's total to one of its threads."""
    return cl.where(layout.first_element(team.thread())[1] == 0, total, 0.0)


def joined(team: Team, sums: Any, layout: Layout) -> Any:
    return reductions.across_threads(team, sums, layout, _ADD, False, _ROWS)


def shrunk(values: Any, factors: Any, is_needed: Any) -> Any:
    return values * factors if is_needed else values
