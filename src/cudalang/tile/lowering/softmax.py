"""Emits the code of a step of an online softmax."""

from __future__ import annotations

from cudalang.ir.nodes import Operation
from cudalang.tile.analysis.decisions import Analysis
from cudalang.tile.device import conversions, softmax
from cudalang.tile.lowering.access import layout_of, load, load_as, run, store, write
from cudalang.tile.recording import steps
from cudalang.tile.recording.buffers import Team


def expand_softmax_step(analysis: Analysis, op: Operation, step: steps.SoftmaxStep, team: Team) -> None:
    layout = layout_of(step.scores.buffer)
    rows = layout.projected((0,))
    peak, total = (load_as(team, each.buffer, rows, (0,)) for each in (step.peak, step.total))
    scores, dtype = load(step.scores.buffer), step.weights.dtype
    weights, added, peak, has_risen, fading = run(
        softmax.weigh, team, scores, layout, step.scale, peak, dtype
    )
    for sums in step.sums:
        own = layout_of(sums.buffer)
        factors = run(conversions.change_layout, team, fading, rows, own.projected((0,)))
        is_needed = has_risen if own.projected((0,)).threads == rows.threads else True
        store(
            sums.buffer, run(softmax.shrunk, load(sums.buffer), softmax.along_rows(factors, own), is_needed)
        )
    write(team, step.weights, weights, layout)
    write(team, step.peak, peak, rows)
    added = added if step.is_split else run(softmax.joined, team, added, layout)
    write(team, step.total, total * fading + added, rows)


def expand_share_total(analysis: Analysis, op: Operation, step: steps.ShareTotal, team: Team) -> None:
    total = step.total.buffer
    store(total, run(softmax.joined if step.joins else softmax.split, team, load(total), step.layout))
