"""The gradients of plain attention on Hopper, up to dim 128. It computes what `key_gradients` does.

Each of two warpgroups has 64 keys. They take turns to start products, so that one's arithmetic runs beside
the other's products. For the queries' gradient they exchange those of their scores, and each computes half.
Blocks stay, and draw tickets for shares of the work.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import cudalang as cl
from cudalang import pipeline
from cudalang.kernels.attention.hopper_sums import PATCH_COLUMNS, patch_at
from cudalang.kernels.attention.memory import Outlet, Stages, create_outlet, create_stages, store_rows
from cudalang.kernels.attention.shares import KEYS, Config, Share, Shares
from cudalang.kernels.attention.tiling import GROUP_ROWS
from cudalang.layouts.mma import WARP_ROWS
from cudalang.layouts.shared_tiles import CHUNK, Panels

_TURN, _EXCHANGE = 1, 3  # the first of each kind of barrier
_SUMMARIES_AHEAD = 64  # columns, whose logarithms have registers while the scores are computed
_STAGES = 2


@dataclass(frozen=True)
class Inputs:
    """What the producer puts in shared memory: for each share, and for each step."""

    tickets: Any
    ticket_pipe: pipeline.Pipeline
    k: Stages
    v: Stages
    key_pipe: pipeline.Pipeline
    q: Stages
    d_out: Stages
    summaries: Any
    query_pipe: pipeline.Pipeline


@dataclass(frozen=True)
class Outputs:
    exchanged: Any  # the scores' gradients, for two steps
    outlets: tuple[Outlet, ...]  # of dk and dv
    dq_sums: Any
    parts: Any


@cl.kernel(thread_count=384, min_blocks_per_sm=1)
def gradients(
    q: Any,
    k: Any,
    v: Any,
    d_out: Any,
    summaries: Any,
    dq_sums: Any,
    dk: Any,
    dv: Any,
    parts: Any,
    tickets: Any,
    scale: float,
    shares: Shares,
    config: cl.Constant[Config],
) -> None:
    inputs = _create_inputs(q, k, v, d_out, config)
    consumers, producer = pipeline.warp_roles(8, 4)
    shape = (2, *Panels.of((KEYS, config.queries), q.dtype).shape)
    exchanged = cl.shared_array(shape, q.dtype, dynamic=True, alignment=1024)
    outlet = create_outlet(dk, config.dim, KEYS)
    outputs = Outputs(exchanged, (outlet, outlet.leading_to(dv)), dq_sums, parts)
    queries, keys, group = (cl.int32(each) for each in (q.shape[2], k.shape[2], q.shape[1] // k.shape[1]))
    batch_rows = cl.int32(summaries.shape[2] // q.shape[0])

    def share_of(ticket: Any) -> tuple[Share, Any]:
        """And its batch's first row in the workspaces."""
        share = shares.share(ticket, queries, group, config)
        return share, share.batch * batch_rows

    if producer.elect():
        for each in (inputs.q, inputs.d_out, inputs.k, inputs.v):
            cl.prefetch_tensor_map(each.source)
    pipeline.sync()
    cl.grid_dependency_control_wait()
    if producer.active:
        cl.setmaxregister_decrease(24)
        if producer.elect():
            _produce(inputs, summaries, tickets, shares.count, share_of, config)
    else:
        cl.setmaxregister_increase(240)
        _consume(inputs, consumers, outputs, keys, scale, shares, share_of, config)


def _create_inputs(q: Any, k: Any, v: Any, d_out: Any, config: Config) -> Inputs:
    def pipe(*arrays: Any) -> pipeline.Pipeline:
        source = pipeline.Tma(*[each[0] for each in arrays])
        return pipeline.create(arrays[0].shape[0], source, pipeline.Wgmma(2), synchronize=False)

    k, v = (create_stages(x, config.dim, KEYS, 1) for x in (k, v))
    q, d_out = (create_stages(x, config.dim, config.queries, _STAGES) for x in (q, d_out))
    summaries = cl.shared_array((_STAGES, 2, config.queries), cl.float32, alignment=128)
    tickets = cl.shared_array(2, cl.int32)
    ticket_pipe = pipeline.create(2, pipeline.Threads(1), pipeline.Threads(256), synchronize=False)
    key_pipe, query_pipe = pipe(k.tiles, v.tiles), pipe(q.tiles, d_out.tiles, summaries)
    return Inputs(tickets, ticket_pipe, k, v, key_pipe, q, d_out, summaries, query_pipe)


def _produce(inputs: Inputs, summaries: Any, tickets: Any, count: Any, share_of: Any, config: Config) -> None:
    ticket_at, key_at, query_at = (
        inputs.ticket_pipe.start(),
        inputs.key_pipe.start(),
        inputs.query_pipe.start(),
    )
    of_summaries = cl.tensor_map_tiled(summaries, (config.queries, 2, 1), order=(2, 1, 0))
    ticket = cl.int32(cl.block_index(0))
    while True:
        inputs.tickets[inputs.ticket_pipe.acquire(ticket_at).index] = ticket
        inputs.ticket_pipe.commit(ticket_at)
        ticket_at = ticket_at.advance()
        if ticket >= count:
            break
        share, base = share_of(ticket)
        head, top = share.head, share.top
        for step in cl.range(share.steps, unroll=1):
            stage, query_at = inputs.query_pipe.acquire(query_at), query_at.advance()
            for each in (inputs.q, inputs.d_out):
                each.fill(stage, top, head, share.batch)
            corner, target = (base + top, 0, head), inputs.summaries.pointer(stage.index)
            cl.copy_async_bulk_tensor_global_to_shared(of_summaries, corner, target, stage.barrier)
            if step == 0:  # after the queries, whose stage is free sooner
                stage, key_at = inputs.key_pipe.acquire(key_at), key_at.advance()
                for each in (inputs.k, inputs.v):
                    each.fill(stage, share.start, share.key_head, share.batch)
            head, top = share.after(head, top, config)
        ticket = cl.int32(cl.block_count(0)) + cl.atomic_add(tickets.pointer(), 1, memory_order="RELAXED")


def _consume(
    inputs: Inputs,
    role: pipeline.Role,
    outputs: Outputs,
    keys: Any,
    scale: Any,
    shares: Shares,
    share_of: Any,
    config: Config,
) -> None:
    dtype, group, warp, depth = inputs.q.tiles.dtype, role.warpgroup_index, role.warp_index, config.queries
    ticket_at, key_at, query_at = (
        inputs.ticket_pipe.start(),
        inputs.key_pipe.start(),
        inputs.query_pipe.start(),
    )
    panels, exchanged = Panels.of((KEYS, depth), dtype), outputs.exchanged
    outlets, dq_sums, parts = outputs.outlets, outputs.dq_sums, outputs.parts
    # This warpgroup's half of a step's queries or of the columns, whichever has two panels.
    query_panel, column_panel = (group, 0) if config.dim == PATCH_COLUMNS else (0, group)
    parity = cl.int32(0)

    def take_turn() -> None:
        cl.barrier_sync_block(256, _TURN + group, aligned=True)

    def pass_turn() -> None:
        cl.barrier_arrive_block(256, _TURN + 1 - group, aligned=True)

    def start_scores(left: Stages, right: Stages) -> Any:
        lefts, rights = left.descriptor(0, group * GROUP_ROWS), right.descriptor(query_at.index)
        return _start_product(
            depth, [lefts + at for at in left.offsets()], [rights + at for at in right.offsets()], dtype
        )

    def start_adding(sums: Any, left: Any, right: Stages) -> Any:
        rights = right.descriptor(query_at.index)
        running, left = cl.wgmma_fence(cl.wgmma_accumulator(sums), left)
        for at, offset in enumerate(right.offsets(k_major=False)):
            running = cl.wgmma(running, left[8 * at : 8 * at + 8], rights + offset, dtype, transpose_b=True)
        cl.wgmma_commit_group()
        return running

    def start_query_gradient() -> Any:
        first = panels.descriptor(exchanged.pointer((0, query_panel))) + cl.uint32(
            parity * (panels.bytes // CHUNK)
        )
        lefts = [first + at for at in panels.descriptor_offsets(16, False)]
        rights = [inputs.k.descriptor(0, 0, column_panel) + at for at in inputs.k.offsets(k_major=False)]
        return _start_product(PATCH_COLUMNS, lefts, rights, dtype, transpose_a=True, transpose_b=True)

    def summary(kind: int, start: int, end: int) -> list[Any]:
        """A value for each of this thread's scores."""
        first = inputs.summaries.pointer((query_at.index, kind, 2 * (cl.lane_index() % 4)))
        pairs = [(first + at).load(count=2, alignment=8) for at in range(start, end, 8)]
        return [each for pair in pairs for each in (pair, pair)]

    def step(dk: Any, dv: Any, share: Share, head: Any, top: Any, row: Any) -> tuple[Any, Any]:
        inputs.query_pipe.wait(query_at)
        take_turn()
        scores, d_weights = start_scores(inputs.k, inputs.q), start_scores(inputs.v, inputs.d_out)
        pass_turn()
        ahead = summary(0, 0, _SUMMARIES_AHEAD)
        scores = cl.wgmma_wait_group(1, scores)
        logs = cl.Vector(*ahead, *summary(0, _SUMMARIES_AHEAD, depth))
        weights = cl.exp2(cl.fma(scores, scale * math.log2(math.e), -logs), flush_to_zero=True)
        # The branch also keeps ptxas from putting the next wait before the exponentials.
        if share.start + KEYS > (min(top + 1, keys) if config.causal else keys):
            weights = _masked(weights, share.start + warp * WARP_ROWS, top, keys, config.causal)
        excess = cl.wgmma_wait_group(0, d_weights) - cl.Vector(*summary(1, 0, depth))
        d_scores, narrow = (weights * excess).astype(dtype), weights.astype(dtype)
        store_rows(d_scores, exchanged[parity], panels, warp)
        cl.barrier_arrive_block(256, _EXCHANGE + 1 - group, aligned=True)
        take_turn()
        dv, dk = start_adding(dv, narrow, inputs.d_out), start_adding(dk, d_scores, inputs.q)
        cl.barrier_sync_block(256, _EXCHANGE + group, aligned=True)
        dq = start_query_gradient()
        pass_turn()
        dk, dv = cl.wgmma_wait_group(1, dk, dv)
        inputs.query_pipe.release(query_at)
        patch = patch_at(dq_sums, head, row + query_panel * GROUP_ROWS + warp % 4 * WARP_ROWS, column_panel)
        _add_patch(cl.wgmma_wait_group(0, dq), patch)
        return dk, dv

    if group == 1:
        pass_turn()
    while True:
        ticket = cl.shfl_sync(inputs.tickets[inputs.ticket_pipe.wait(ticket_at).index], 0)
        inputs.ticket_pipe.release(ticket_at)
        ticket_at = ticket_at.advance()
        cl.syncwarp()  # or ptxas takes the loop for divergent, and avoids uniform registers
        if ticket >= shares.count:
            break
        share, base = share_of(ticket)
        dk = dv = cl.Vector.fill(0.0, config.dim // 2)
        if share.steps > 0:
            inputs.key_pipe.wait(key_at)
            head, top, remaining = share.head, share.top, share.steps
            while True:
                dk, dv = step(dk, dv, share, head, top, base + top)
                query_at, parity, remaining = query_at.advance(), parity ^ 1, remaining - 1
                head, top = share.after(head, top, config)
                if remaining == 0:
                    break
            inputs.key_pipe.release(key_at)
            key_at = key_at.advance()
        for kind, sums in enumerate((dk * scale, dv)):
            if ticket < shares.whole_tiles:
                outlets[kind].store(sums, warp, share.start + warp * WARP_ROWS, share.key_head, share.batch)
            else:
                _store_part(sums, parts.pointer((ticket - shares.whole_tiles, kind, warp * WARP_ROWS)))
    if group == 0:
        take_turn()  # leaves no arrival behind
    outlets[0].drain()


def _start_product(columns: int, lefts: list[Any], rights: list[Any], dtype: cl.DType, **options: Any) -> Any:
    product = cl.wgmma_fence(cl.wgmma_accumulator(columns))
    for at, pair in enumerate(zip(lefts, rights, strict=True)):
        product = cl.wgmma(product, *pair, dtype, accumulate=at > 0, **options)
    cl.wgmma_commit_group()
    return product


def _masked(weights: Any, start: Any, top: Any, keys: Any, causal: bool) -> Any:
    """Hide the keys past the last, and if `causal` those after each query. `start` is the warp's first."""
    line, member = divmod(cl.lane_index(), 4)
    own = start + line + cl.Vector(0, 8)
    firsts = cl.where(own < keys, own - top - 2 * member if causal else 0, KEYS)
    return cl.Vector(
        *[cl.where(at // 4 * 8 + at % 2 < firsts[at // 2 % 2], 0.0, x) for at, x in enumerate(weights)]
    )


def _add_patch(sums: Any, patch: Any) -> None:
    """Straight from registers, since the products leave shared memory no time to spare."""
    first = patch + 4 * cl.lane_index()
    for at in cl.static_iter(range(0, len(sums), 4)):
        cl.atomic_rmw("ADD", first + 32 * at, sums[at : at + 4], memory_order="RELAXED", alignment=CHUNK)


def _store_part(sums: Any, rows: Any) -> None:
    dim, (line, member) = 2 * len(sums), divmod(cl.lane_index(), 4)
    first = rows + (line * dim + 2 * member)
    for at in cl.static_iter(range(0, len(sums), 2)):
        (first + (at // 2 % 2 * 8 * dim + at // 4 * 8)).store(sums[at : at + 2], alignment=8)
