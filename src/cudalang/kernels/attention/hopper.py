"""Plain attention on Hopper, up to dim 128. One thread loads tiles, and the warpgroups take turns.

In its turn a warpgroup starts two products: the scores of one block of keys, and the previous block's
weights times its values. Its softmax then runs beside the other warpgroups' products. Blocks go from
last to first, so only a tile's first step has keys to hide.
"""

from __future__ import annotations

from typing import Any

import cudalang as cl
from cudalang import pipeline
from cudalang.kernels.attention.memory import Outlet, Ring, create_outlet, create_ring
from cudalang.kernels.attention.softmax import masked, per_element, start_softmax
from cudalang.kernels.attention.tiling import GROUP_ROWS, Config, Schedule
from cudalang.layouts.mma import WARP_ROWS

_REGISTERS = {2: (24, 240), 3: (32, 160)}  # of the producer and of each consumer, by the number of those


@cl.kernel(thread_count=lambda config: 128 * (config.groups + 1), min_blocks_per_sm=1)
def attention_kernel(
    q: Any, k: Any, v: Any, out: Any, lse: Any, scale: float, schedule: Schedule, config: cl.Constant[Config]
) -> None:
    """`scale` is positive, and includes log2(e), for powers of 2. `lse` may be None."""
    readers = pipeline.Wgmma(config.groups)
    rings = (
        create_ring(q, config.dim, config.rows, 2, readers),
        create_ring(k, config.dim, config.keys, config.stages, readers),
        create_ring(v, config.dim, config.keys, config.stages, readers),
    )
    outlet = create_outlet(out, config.dim, config.rows)
    consumers, producer = pipeline.warp_roles(4 * config.groups, 4)
    if producer.elect():
        for ring in rings:
            cl.prefetch_tensor_map(ring.source)
    pipeline.sync()
    cl.grid_dependency_control_launch_dependents()
    cl.grid_dependency_control_wait()
    if producer.active:
        cl.setmaxregister_decrease(_REGISTERS[config.groups][0])
        if producer.elect():
            _produce(*rings, cl.int32(k.shape[2]), schedule, config)
    else:
        cl.setmaxregister_increase(_REGISTERS[config.groups][1])
        _consume(*rings, outlet, lse, consumers, cl.int32(k.shape[2]), scale, schedule, config)


def _produce(q: Ring, k: Ring, v: Ring, key_count: Any, schedule: Schedule, config: Config) -> None:
    q_at, k_at, v_at = q.pipe.start(), k.pipe.start(), v.pipe.start()
    for index in cl.range(schedule.tile_count(config), unroll=1):
        row, head, batch = schedule.tile(index, config)
        key_head = head // schedule.heads_per_key_head
        key = (config.blocks_seen(row + config.rows, key_count) - 1) * config.keys
        k_at = k.load(k_at, key, key_head, batch)
        q_at = q.load(q_at, row, head, batch)
        while key > 0:
            k_at = k.load(k_at, key - config.keys, key_head, batch)
            v_at = v.load(v_at, key, key_head, batch)
            key -= config.keys
        v_at = v.load(v_at, 0, key_head, batch)


def _consume(
    q: Ring,
    k: Ring,
    v: Ring,
    outlet: Outlet,
    lse: Any,
    role: pipeline.Role,
    key_count: Any,
    scale: Any,
    schedule: Schedule,
    config: Config,
) -> None:
    dtype, group, warp = q.tiles.dtype, role.warpgroup_index, role.warp_index
    q_at, k_at, v_at = q.pipe.start(), k.pipe.start(), v.pipe.start()
    is_last = group == config.groups - 1

    def take_turn() -> None:
        cl.barrier_sync_block(256, 1 + group, aligned=True)

    def pass_turn() -> None:
        cl.barrier_arrive_block(256, 1 if is_last else 2 + group, aligned=True)

    def open_tile(index: Any) -> tuple[Any, ...]:
        """This warp's place, its queries, how many blocks it needs, and whether the tile has one more."""
        nonlocal k_at
        row, head, batch = schedule.tile(index, config)
        queries = q.wait(q_at, group * GROUP_ROWS)
        blocks = config.blocks_seen(row + (group + 1) * GROUP_ROWS, key_count)
        skips = config.has_uneven_groups and blocks < config.blocks_seen(row + config.rows, key_count)
        if skips:
            take_turn()
            pass_turn()
            k.wait(k_at)
            k_at = k.release(k_at)
        return (row + warp * WARP_ROWS, head, batch), queries, blocks, skips

    def multiply(queries: Any, output: Any = None, weights: Any = None) -> tuple[Any, Any]:
        """One turn. Returns the scores while the second product, if there is one, is still running."""
        nonlocal k_at
        keys = k.wait(k_at)
        take_turn()
        product = cl.wgmma_fence(cl.wgmma_accumulator(config.keys))
        lefts, rights = [queries + at for at in q.offsets()], [keys + at for at in k.offsets()]
        for at, (left, right) in enumerate(zip(lefts, rights, strict=True)):
            product = cl.wgmma(product, left, right, dtype, accumulate=at > 0, negate=config.negate)
        cl.wgmma_commit_group()
        running = None if output is None else _start_adding(output, weights, v, v_at)
        pass_turn()
        scores = cl.wgmma_wait_group(0 if output is None else 1, product)
        k_at = k.release(k_at)
        return scores, running

    def finish(running: Any) -> Any:
        nonlocal v_at
        output = cl.wgmma_wait_group(0, running)
        v_at = v.release(v_at)
        return output

    def first_step(scores: Any, row: Any, blocks: Any) -> tuple[Any, Any]:
        rows = row + cl.mma_coordinates("c", dtype, k=16)[0][0] + cl.Vector(0, 8)
        ends = cl.minimum(rows + 1, key_count) if config.causal else cl.Vector.fill(key_count, 2)
        if config.causal or key_count % config.keys:
            scores = masked(scores, ends - (blocks - 1) * config.keys)
        return start_softmax(scale, scores), scores

    if is_last:
        pass_turn()
    index, tile_count = cl.int32(0), schedule.tile_count(config)
    place, queries, blocks, skips = open_tile(0)
    softmax, scores = first_step(multiply(queries)[0], place[0], blocks)
    while True:
        if skips:
            v.wait(v_at)
            v_at = v.release(v_at)
        output, remaining = cl.Vector.fill(0.0, config.dim // 2), blocks - 1
        while True:  # once, and again for each block that needs new peaks
            (softmax, weights), in_range = softmax.weigh(scores, dtype), True
            while in_range and remaining > 0:
                scores, running = multiply(queries, output, weights)
                output, remaining = finish(running), remaining - 1
                softmax, weights, in_range = softmax.try_weighing(scores, dtype)
            if in_range:
                break
            softmax, output = softmax.covering(scores, output)
        q_at = q.release(q_at)
        index += 1
        finished, factors = place, per_element(softmax.normalizers(), len(output))
        if lse is not None:
            _store_logarithms(lse, softmax.logarithms(), *place)
        if index == tile_count:
            break
        # The next tile's first scores share a turn with this tile's last values.
        place, queries, blocks, skips = open_tile(index)
        scores, running = multiply(queries, output, weights)
        softmax, scores = first_step(scores, place[0], blocks)
        outlet.store(finish(running) * factors, warp, *finished)
    outlet.store(finish(_start_adding(output, weights, v, v_at)) * factors, warp, *finished)
    if group == 0:
        take_turn()  # leaves no arrival behind
    outlet.drain()


def _store_logarithms(lse: Any, values: Any, row: Any, head: Any, batch: Any) -> None:
    """Of the four lanes that share two rows, the first two each store one."""
    line, member = divmod(cl.lane_index(), 4)
    if member < 2 and (row := row + line + 8 * member) < lse.shape[2]:
        lse[batch, head, row] = cl.where(member == 0, values[0], values[1])
    cl.syncwarp()  # or ptxas takes the caller's loop for divergent, and avoids uniform registers


def _start_adding(output: Any, weights: Any, v: Ring, v_at: pipeline.State) -> Any:
    values = v.wait(v_at)
    running, weights = cl.wgmma_fence(cl.wgmma_accumulator(output), weights)
    for at, offset in enumerate(v.offsets(k_major=False)):
        left, right = weights[8 * at : 8 * at + 8], values + offset
        running = cl.wgmma(running, left, right, weights.dtype, transpose_b=True)
    cl.wgmma_commit_group()
    return running
