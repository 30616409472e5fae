"""`cross_entropy` and its gradient. Each reads the logits once.

The forward pass leaves a record of four int32 words for each row: the bits of its largest logit, of the
inverse of `sum(exp(logits - largest))` and of its loss, and its target, or -1 if it is ignored. After the
last row's record, the first word holds the bits of what the reduction multiplied the sum by.
"""

from __future__ import annotations

import math
import numbers
from dataclasses import dataclass
from typing import Any

import cudalang as cl
from cudalang.ir.protocol import describe
from cudalang.kernels import operands
from cudalang.kernels.dependent_launches import allow_next_kernel, can_start_early, wait_for_previous_kernel
from cudalang.kernels.routing import library_function
from cudalang.kernels.rows.checks import check_rows, check_shaped
from cudalang.kernels.rows.dealing import WARP, Piece, Row, RowAxes, RowTiling, own_row
from cudalang.kernels.rows.elementwise import map_rows
from cudalang.kernels.rows.kernels import merge_row, summarize_tiles
from cudalang.kernels.rows.layout import rows_of
from cudalang.kernels.rows.summaries import Softmax

RECORD = 4
REDUCTIONS = ("mean", "sum", "none")
PIECES = 8  # that a thread loads at once, in a row that has work for more than one warp
MAX_WARPS = 16  # that share a row
_ADDERS = 1024


@library_function
def cross_entropy(
    logits: Any,
    targets: Any,
    *,
    ignore_index: int = -100,
    reduction: cl.Constant[str] = "mean",
    out: Any = None,
    stream: Any = None,
) -> Any:
    """`-log(softmax(logits))[target]` along the last axis, in float32. `targets` has the other axes.

    `reduction` is "mean", "sum" or "none". A row whose target is `ignore_index` has no loss, and does not
    count in the mean. Any other target that is not a column of `logits` stops the kernel, as an assertion.
    """
    return _losses(stream, logits, targets, ignore_index, reduction, out)[0]


@cl.host_entry
def losses_and_records(
    logits: Any, targets: Any, ignore_index: int, reduction: cl.Constant[str], *, stream: Any = None
) -> Any:
    return _losses(stream, logits, targets, ignore_index, reduction, None)


@cl.host_entry
def cross_entropy_gradient(
    grad: Any, logits: Any, records: Any, *, out: Any = None, stream: Any = None
) -> Any:
    """`grad` has no axes, or one element for each row. `out` may be `logits`."""
    check_shaped("cross_entropy", "grad", grad, logits.shape[:-1] if grad.ndim else (), [cl.float32])
    out = cl.empty_like(logits, stream=stream) if out is None else out
    per_row = (grad,) if grad.ndim else ()
    rows = rows_of((logits, out), per_row=per_row)
    op = _Gradient(records, None if per_row else grad, cl.int64(rows.count))
    map_rows(stream, (logits, out, *per_row), op, rows)
    return out


def _losses(stream: Any, logits: Any, targets: Any, ignore_index: Any, reduction: str, out: Any) -> Any:
    check_rows("cross_entropy", "logits", logits)
    check_shaped("cross_entropy", "targets", targets, logits.shape[:-1], (cl.int64, cl.int32))
    if not isinstance(ignore_index, numbers.Integral):
        raise cl.TypeCheckingError(
            f"cross_entropy: 'ignore_index' must be an int, not {describe(ignore_index)}"
        )
    if reduction not in REDUCTIONS:
        raise cl.InvalidValueError(
            f"cross_entropy: 'reduction' must be one of {REDUCTIONS}, not {reduction!r}"
        )
    shape = targets.shape if reduction == "none" else ()
    out = operands.result(
        "cross_entropy", out, shape, cl.float32, stream, logits, logits=logits, targets=targets
    )
    records = cl.empty_like(logits, (math.prod(targets.shape) + 1, RECORD), cl.int32, stream=stream)
    _measure(stream, logits, (targets, out) if shape else (targets,), records, cl.int64(ignore_index))
    if not shape:
        early = can_start_early(stream)
        arguments = records, out, reduction == "mean"
        cl.launch(stream, 1, None, add_losses, arguments, programmatic_dependent_launch=early)
    return out, records


def _measure(stream: Any, logits: Any, per_row: Any, records: Any, ignore_index: Any) -> None:
    rows = rows_of((logits,), per_row=per_row)
    vectors = max(rows.width // rows.vector, 1)
    pieces, lanes = (PIECES if vectors > 4 * WARP else 4), (WARP if vectors > 16 else 4)
    tiles = cl.cdiv(vectors, MAX_WARPS * WARP * pieces)
    threads = (
        cl.cdiv(vectors, tiles * pieces * lanes) * lanes
    )  # the fewest, so that the last tile is full too
    height = max(4 * WARP // threads, 1)
    tiling = RowTiling(rows.vector, pieces, lanes, rows.ragged, "block" if threads > WARP else "warp")
    for fits, layout in rows.layouts():
        if fits and rows.count > 0:
            arguments = (logits, *per_row), records, ignore_index, layout, tiles, tiling
            cl.launch(stream, cl.cdiv(rows.count, height), (threads, height), row_losses, arguments)


@cl.kernel(max_threads_per_block=MAX_WARPS * WARP, min_blocks_per_sm=2)
def row_losses(
    arrays: Any, records: Any, ignore_index: Any, layout: RowAxes, tiles: int, tiling: cl.Constant[RowTiling]
) -> None:
    """The arrays are the logits, the targets and perhaps the losses."""
    allow_next_kernel()
    row = own_row(arrays, layout, tiling)
    is_writer = (cl.thread_index(0) == 0) & (row.index < layout.rows)
    target = cl.int64(row.starts[1].load(mask=is_writer))
    own = summarize_tiles(Softmax(), row, tiles, cl.thread_count(0) * tiling.pieces)
    is_valid = cl.uint64(target) < cl.uint64(row.width)
    chosen = (row.source + target * row.steps[0]).load(mask=is_writer & is_valid)
    peak, total = merge_row(Softmax(), own, None, tiling)
    if is_writer:
        counts = target != ignore_index
        cl.assert_(is_valid or not counts, "cross_entropy: 'targets' has an element that is out of range")
        loss = cl.where(counts, peak - cl.float32(chosen) + cl.log(total), 0.0)
        words = cl.Vector(peak, cl.rcp(total, approx=True), loss).bitcast(cl.int32)
        record = cl.Vector(words, cl.int32(cl.where(counts, target, -1)))
        records.pointer(row.index).store(record, alignment=16)
        for losses in row.starts[2:]:
            losses.store(loss)
        if row.index == 0:
            records.pointer(layout.rows).store(_last_record(1.0), alignment=16)


def _last_record(factor: Any) -> cl.Vector:
    return cl.Vector(cl.bitcast(cl.float32(factor), cl.int32), 0, 0, 0)


@cl.kernel(thread_count=_ADDERS)
def add_losses(records: Any, out: Any, is_mean: cl.Constant[bool]) -> None:
    wait_for_previous_kernel()
    rows, total, count = len(records) - 1, cl.float64(0), cl.int64(0)
    for row in cl.range(cl.thread_index(0), rows, _ADDERS, unroll=4):
        loss, target = records.pointer((row, 2)).load(count=2, alignment=8)
        total, count = total + cl.float64(cl.bitcast(loss, cl.float32)), count + cl.int64(target >= 0)
    total, divisor = cl.block_reduce(total), cl.float64(cl.block_reduce(count) if is_mean else 1)
    if cl.thread_index(0) == 0:
        out.pointer().store(cl.float32(total / divisor))
        records.pointer(rows).store(_last_record(1 / divisor), alignment=16)


@dataclass(frozen=True)
class _Gradient:
    records: Any
    grad: Any  # None if the third array has one for each row
    rows: Any

    pieces = 4

    def load(self, row: Row, pieces: Any) -> Any:
        held, exists = row.load(pieces), row.index < self.rows
        record = self.records.pointer(row.index).load(count=RECORD, alignment=16, mask=exists)
        if self.grad is None:
            scale = row.starts[2].load(mask=exists)
        else:
            scale = self.grad.pointer().load() * cl.bitcast(self.records[self.rows, 0], cl.float32)
        return [(values, record, scale) for values in held]

    def store(self, row: Row, piece: Piece, loaded: Any) -> None:
        values, record, scale = loaded
        (peak, inverse), target = record[:2].bitcast(cl.float32), record[3]
        result = cl.exp(cl.float32(values) - peak, approx=True) * (inverse * scale)
        # One branch covers both rare cases, so that most pieces pay for neither.
        if (target < 0) | (cl.uint32(target - piece.column) < piece.length):
            hit = [cl.where(target - piece.column == i, each - scale, each) for i, each in enumerate(result)]
            result = cl.Vector(*[cl.where(target < 0, 0.0, each) for each in hit])
        row.store(piece, result, array=1)
