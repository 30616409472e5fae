"""Attention for Hopper: one thread loads tiles, and warpgroups take turns at the tensor cores."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import cudalang as cl
from cudalang import pipeline
from cudalang.kernels.attention_softmax import _by_row, masked, per_element, start_softmax, too_large
from cudalang.kernels.attention_tiling import GROUP_ROWS, Config, Schedule

PANEL = 64  # columns in a swizzled row of 128 bytes; wider tiles are stored panel by panel
WARP_ROWS = 16
SWIZZLE = cl.SwizzleMode.SWIZZLE_128B


@dataclass(frozen=True)
class Ring:
    """Stages of one operand in shared memory."""

    source: Any
    tiles: Any  # by stage, panel, row and column
    pipe: pipeline.Pipeline

    def load(self, state: pipeline.State, row: Any, head: Any, batch: Any) -> pipeline.State:
        stage, (_, panels, rows, _) = self.pipe.acquire(state), self.tiles.shape
        multicast = self.pipe.producer.multicast
        first = cl.block_rank_in_cluster() * (rows // 2) if multicast else 0
        for panel in cl.static_iter(range(panels)):
            place = self.tiles.pointer((stage.index, panel, first))
            cl.copy_async_bulk_tensor_global_to_shared(
                self.source,
                (panel * PANEL, row + first, head, batch),
                cl.map_shared_to_cluster(place, cl.block_rank_in_cluster()) if multicast else place,
                stage.barrier,
                multicast_mask=3 if multicast else None,
            )
        return state.advance()

    def wait(self, state: pipeline.State, row: Any = 0) -> Any:
        """The descriptor of a stage, once it is full."""
        self.pipe.wait(state)
        _, panels, rows, _ = self.tiles.shape
        first = cl.WgmmaSharedMemoryDescriptor(self.tiles.pointer((0, 0, row)), rows * 128, 1024, 0, SWIZZLE)
        return first.encode() + cl.uint32(state.index * panels * rows * 8)

    def release(self, state: pipeline.State) -> pipeline.State:
        self.pipe.release(state)
        return state.advance()


def _tensor_map(array: Any, rows: int) -> Any:
    return cl.tensor_map_tiled(array, (PANEL, rows, 1, 1), order="F", swizzle=SWIZZLE, l2_promotion="L2_128B")


def _ring(array: Any, stages: int, rows: int, sharers: int, config: Config, consumer: Any) -> Ring:
    shape = (stages, config.dim // PANEL, rows, PANEL)
    tiles = cl.shared_array(shape, array.dtype, dynamic=True, alignment=1024)
    producer = pipeline.Tma(tiles[0], multicast=sharers > 1)
    pipe = pipeline.create(stages, producer, consumer, synchronize=False)
    return Ring(_tensor_map(array, rows // sharers), tiles, pipe)


@cl.kernel(
    thread_count=lambda config: 128 * (config.groups + 1),
    block_in_cluster_count=lambda config: config.cluster,
    min_blocks_per_sm=1,
)
def attention_kernel(
    q: Any, k: Any, v: Any, out: Any, scale: float, schedule: Schedule, config: cl.Constant[Config]
) -> None:
    """`scale` is positive, and includes the factor that turns powers of e into powers of 2."""
    readers = pipeline.Wgmma(config.groups)
    rings = (
        _ring(
            q,
            1 if config.q_registers or not config.chain else 2,
            GROUP_ROWS * config.groups,
            1,
            config,
            pipeline.Warps(4 * config.groups) if config.q_registers else readers,
        ),
        _ring(k, config.k_stages, config.keys, config.cluster, config, readers),
        _ring(v, config.v_stages, config.keys, config.cluster, config, readers),
    )
    staging = cl.shared_array(
        (config.dim // PANEL, GROUP_ROWS * config.groups, PANEL), out.dtype, dynamic=True, alignment=1024
    )
    if cl.warp_index() == 1 and cl.elect_sync():
        for ring in rings:
            cl.prefetch_tensor_map(ring.source)
    pipeline.sync()
    if config.pdl:
        cl.grid_dependency_control_launch_dependents()
        cl.grid_dependency_control_wait()
    consumers, producer = pipeline.warp_roles(4 * config.groups, 4)
    if producer.active:
        cl.setmaxregister_decrease(24 if config.groups == 2 else 32)
        if producer.elect():
            _produce(*rings, k.shape[2], schedule, config)
    else:
        cl.setmaxregister_increase(240 if config.groups == 2 else 160)
        _consume(*rings, staging, out, k.shape[2], scale, consumers, schedule, config)


def _rank(config: Config) -> Any:
    return cl.block_rank_in_cluster() if config.cluster > 1 else 0


def _produce(q: Ring, k: Ring, v: Ring, key_count: Any, schedule: Schedule, config: Config) -> None:
    q_at, k_at, v_at = q.pipe.start(), k.pipe.start(), v.pipe.start()
    for turn in cl.range(schedule.tile_count(config), unroll=1):
        row, head, batch = schedule.tile(turn, config)
        key_head = head // schedule.heads_per_key_head
        key = (config.blocks_seen(row + config.rows, key_count) - 1) * config.keys
        k_at = k.load(k_at, key, key_head, batch)
        q_at = q.load(q_at, row + _rank(config) * GROUP_ROWS * config.groups, head, batch)
        while key > 0:
            k_at = k.load(k_at, key - config.keys, key_head, batch)
            v_at = v.load(v_at, key, key_head, batch)
            key -= config.keys
        v_at = v.load(v_at, 0, key_head, batch)
    if config.cluster > 1:
        k.pipe.producer_tail(k_at)
        v.pipe.producer_tail(v_at)


def _consume(
    q: Ring,
    k: Ring,
    v: Ring,
    staging: Any,
    out: Any,
    key_count: Any,
    scale: Any,
    role: pipeline.Role,
    schedule: Schedule,
    config: Config,
) -> None:
    dtype, group, warp = out.dtype, role.warpgroup_index, role.warp_index
    out_map = _tensor_map(out, WARP_ROWS)
    following = 1 if group == config.groups - 1 else group + 2

    def take_turn() -> None:
        if config.turns:
            cl.barrier_sync_block(256, 1 + group, aligned=True)

    def pass_turn() -> None:
        if config.turns:
            cl.barrier_arrive_block(256, following, aligned=True)

    def open_tile(turn: Any) -> tuple[Any, ...]:
        """This warp's place, its queries, and how many of the tile's blocks of keys it needs and skips."""
        nonlocal q_at, k_at
        tile_row, head, batch = schedule.tile(turn, config)
        row = tile_row + (_rank(config) * config.groups + group) * GROUP_ROWS
        blocks, skipped = config.blocks_seen(row + GROUP_ROWS, key_count), 0
        queries = q.wait(q_at, group * GROUP_ROWS)
        if config.q_registers:
            places = _fragment_places(q.tiles[0], warp)
            queries = cl.Vector(*(cl.load_matrix(place, shape="M8N8", count=4) for place in places))
            queries = cl.wgmma_fence(queries.reinterpret_as_vector(dtype, config.dim // 2))
            q_at = q.release(q_at)
        if config.causal and config.keys % config.rows:
            skipped = config.blocks_seen(tile_row + config.rows, key_count) > blocks
            if skipped:
                take_turn()
                pass_turn()
                k.wait(k_at)
                k_at = k.release(k_at)
        return (row + warp % 4 * WARP_ROWS, head, batch), queries, blocks, skipped

    def first_softmax(scores: Any, row: Any, blocks: Any) -> tuple[Any, Any]:
        """The last block of keys comes first, and is the only one in which some are hidden."""
        rows = row + cl.lane_index() // 4 + cl.Vector(0, 8)
        ends = cl.minimum(rows + 1, key_count) if config.causal else cl.Vector.fill(key_count, 2)
        if config.causal or key_count % config.keys:
            scores = masked(scores, ends - (blocks - 1) * config.keys)
        return start_softmax(scale).raised_to(scores)[0], scores

    def first_alone(queries: Any, row: Any, blocks: Any) -> tuple[Any, Any]:
        nonlocal k_at
        keys = k.wait(k_at)
        take_turn()
        product = _start_scores(queries, keys, dtype, config)
        pass_turn()
        scores = cl.wgmma_wait_group(0, product)
        k_at = k.release(k_at)
        return first_softmax(scores, row, blocks)

    def start_both(queries: Any, output: Any, weights: Any) -> tuple[Any, Any]:
        """One turn at the tensor cores. Returns this block's scores while the previous block's values are added."""
        nonlocal k_at
        keys, values = k.wait(k_at), v.wait(v_at)
        take_turn()
        product = _start_scores(queries, keys, dtype, config)
        if config.turns == 2:
            pass_turn()
        accumulator = _start_output(output, weights, values, config)
        if config.turns == 1:
            pass_turn()
        scores = cl.wgmma_wait_group(1, product)
        if config.turns == 3:
            pass_turn()
        k_at = k.release(k_at)
        return scores, accumulator

    def finish(accumulator: Any) -> Any:
        nonlocal v_at
        output = cl.wgmma_wait_group(0, accumulator)
        v_at = v.release(v_at)
        return output

    if group == config.groups - 1:
        pass_turn()
    q_at, k_at, v_at = q.pipe.start(), k.pipe.start(), v.pipe.start()
    turn, tile_count = 0, schedule.tile_count(config)
    place, queries, blocks, skipped = open_tile(0)
    softmax, scores = first_alone(queries, place[0], blocks)
    while True:
        if skipped:
            v.wait(v_at)
            v_at = v.release(v_at)
        weights, sums = softmax.weigh(scores, dtype)
        softmax, output = softmax.plus(sums), cl.Vector.fill(0.0, config.dim // 2)
        for _ in range(blocks - 1):
            scores, accumulator = start_both(queries, output, weights)
            if not config.overlap:
                output = finish(accumulator)
            if not config.lazy:
                softmax, shrink = softmax.raised_to(scores)
            fresh = softmax.powers(scores[: config.overlap or None], config.emulated)
            if config.overlap:
                output = finish(accumulator)
                if config.overlap < len(scores):
                    fresh = cl.Vector(fresh, softmax.powers(scores[config.overlap :], config.emulated))
            weights, sums = fresh.astype(dtype), _by_row(fresh, "add")
            if not config.lazy:
                output *= per_element(shrink, len(output))
            elif too_large(sums):
                softmax, shrink = softmax.raised_to(scores)
                weights, sums = softmax.weigh(scores, dtype)
                output *= per_element(shrink, len(output))
            softmax = softmax.plus(sums)
        if not config.q_registers:
            q_at = q.release(q_at)
        turn += 1
        if turn == tile_count:
            break
        # The next tile's first scores share a turn with this tile's last values.
        done, factors = place, softmax.normalizers()
        if config.chain:
            place, queries, blocks, skipped = open_tile(turn)
            scores, accumulator = start_both(queries, output, weights)
            softmax, scores = first_softmax(scores, place[0], blocks)
            _store(finish(accumulator), factors, staging, out_map, warp, done)
        else:
            _store(
                finish(_start_output(output, weights, v.wait(v_at), config)),
                factors,
                staging,
                out_map,
                warp,
                done,
            )
            place, queries, blocks, skipped = open_tile(turn)
            softmax, scores = first_alone(queries, place[0], blocks)
    output = finish(_start_output(output, weights, v.wait(v_at), config))
    _store(output, softmax.normalizers(), staging, out_map, warp, place)
    if group == 0:
        take_turn()
    cl.copy_async_bulk_wait_group(0, read=True)


def _start_scores(queries: Any, keys: Any, dtype: cl.DType, config: Config) -> Any:
    scores = cl.wgmma_fence(cl.wgmma_accumulator(config.keys))
    for step in cl.static_iter(range(config.dim // 16)):
        panel, within = divmod(step, 4)
        left = (
            queries[8 * step : 8 * step + 8]
            if config.q_registers
            else queries + (panel * GROUP_ROWS * config.groups * 8 + 2 * within)
        )
        right = keys + (panel * config.keys * 8 + 2 * within)
        scores = cl.wgmma(scores, left, right, dtype, accumulate=step > 0, negate=config.negate)
    cl.wgmma_commit_group()
    return scores


def _start_output(output: Any, weights: Any, values: Any, config: Config) -> Any:
    output, weights = cl.wgmma_fence(cl.wgmma_accumulator(output), weights)
    for step in cl.static_iter(range(config.keys // 16)):
        left = weights[8 * step : 8 * step + 8]
        output = cl.wgmma(output, left, values + 128 * step, weights.dtype, transpose_b=True)
    cl.wgmma_commit_group()
    return output


def _fragment_places(tile: Any, warp: Any) -> Any:
    """This lane's address in each 16 × 16 piece of the warp's rows of a swizzled tile."""
    lane = cl.lane_index()
    return [
        tile.pointer(
            (piece // 4, warp * WARP_ROWS + lane % 16, ((piece % 4 * 2 + lane // 16) ^ lane % 8) * 8)
        )
        for piece in cl.static_iter(range(4 * tile.shape[0]))
    ]


def _store(output: Any, factors: Any, staging: Any, out_map: Any, warp: Any, place: tuple[Any, ...]) -> None:
    """Each warp sends its own rows, and so waits for no other."""
    output = (output * per_element(factors, len(output))).astype(staging.dtype)
    cl.copy_async_bulk_wait_group(0, read=True)
    cl.syncwarp()
    for piece, address in enumerate(_fragment_places(staging, warp)):
        cl.store_matrix(address, output[8 * piece : 8 * piece + 8], shape="M8N8")
    cl.fence_proxy_bidirectional("ASYNC", restriction=cl.FenceRestriction.shared_block())
    cl.syncwarp()
    if cl.elect_sync():
        for panel in cl.static_iter(range(staging.shape[0])):
            rows = staging.pointer((panel, warp * WARP_ROWS))
            cl.copy_async_bulk_tensor_shared_to_global(rows, out_map, (panel * PANEL, *place))
        cl.copy_async_bulk_commit_group()
    cl.syncwarp()  # without it, ptxas would keep the descriptors of the next tile in per-thread registers
