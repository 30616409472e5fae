"""Step 5: one block stays on each SM, and works through tiles of 128 × 256. Needs Hopper.

The producer loads the next tile while the consumers store this one, through shared memory and TMA.
Two blocks with neighbouring rows form a cluster: each fetches half of b's tile, and multicasts it to both.

`cudalang.kernels.matmul` goes on from here, to every layout, more types and tile sizes, and fused epilogues.
"""

import numpy as np
from ml_dtypes import bfloat16

import cudalang as cl
from cudalang import pipeline

TILE_M, TILE_N, TILE_K = 128, 256, 64
STAGES, CLUSTER = 4, 2
SHARE = TILE_N // CLUSTER  # the rows of b that one block fetches
PATCH = 64  # c leaves in squares of this side, whose rows are 128 bytes
SWIZZLE = cl.SwizzleMode.SWIZZLE_128B


def tiles_of(array, rows):
    return cl.tensor_map_tiled(array, (64, rows), order="F", swizzle=SWIZZLE)


def describe(tile):
    return cl.WgmmaSharedMemoryDescriptor(tile, 16, 8 * 128, swizzle_mode=SWIZZLE).encode()


def store(c_map, patches, group, first_row, first_column, values):
    """Send a warpgroup's 64 × 256 results out through two patches of shared memory, in turn."""
    lane = cl.lane_index()
    row = group.warp_index % 4 * 16 + lane % 16
    is_sender, barrier = group.thread_index % 128 == 0, 1 + group.warpgroup_index
    for at in cl.static_iter(range(TILE_N // PATCH)):
        patch = patches[at % 2]
        if is_sender:
            cl.copy_async_bulk_wait_group(1, read=True)  # the last store from this patch has read it
        cl.barrier_sync_block(128, barrier, aligned=True)
        for piece in cl.static_iter(range(4)):  # of 16 columns
            fragment = values[32 * at + 8 * piece :][:8]
            swizzled = (2 * piece + lane // 16) ^ row % 8
            cl.store_matrix(patch.pointer((row, 8 * swizzled)), fragment, shape="M8N8")
        cl.fence_proxy_bidirectional("ASYNC", restriction=cl.FenceRestriction.shared_block())
        cl.barrier_sync_block(128, barrier, aligned=True)
        if is_sender:
            corner = (first_column + at * PATCH, first_row)
            cl.copy_async_bulk_tensor_shared_to_global(patch.pointer(), c_map, corner)
            cl.copy_async_bulk_commit_group()


@cl.kernel(thread_count=384, block_in_cluster_count=CLUSTER, min_blocks_per_sm=1)
def multiply(a, b, c):
    a_map, b_map, c_map = tiles_of(a, TILE_M), tiles_of(b, SHARE), tiles_of(c, PATCH)
    a_tiles = cl.shared_array((STAGES, TILE_M, TILE_K), a.dtype, dynamic=True, alignment=1024)
    b_tiles = cl.shared_array((STAGES, TILE_N, TILE_K), b.dtype, dynamic=True, alignment=1024)
    patches = cl.shared_array((2, 2, PATCH, PATCH), c.dtype, dynamic=True, alignment=1024)
    ring = pipeline.create(STAGES, pipeline.Tma(a_tiles[0], b_tiles[0], multicast=True), pipeline.Wgmma(2))
    producer, consumers = pipeline.warp_roles(4, 8)
    tiles = pipeline.TileScheduler(cl.cdiv(c.shape[0], TILE_M * CLUSTER), cl.cdiv(c.shape[1], TILE_N))
    rank, state = cl.block_rank_in_cluster(), ring.start()

    def corner(index):
        row, column = tiles.tile(index)
        return (row * CLUSTER + rank) * TILE_M, column * TILE_N

    if producer.active:
        cl.setmaxregister_decrease(40)  # the consumers need them for 128 sums each
        if producer.elect():
            load, both = cl.copy_async_bulk_tensor_global_to_shared, pipeline.multicast_mask()
            for index in tiles.indices():
                row, column = corner(index)
                for first_k in range(0, a.shape[1], TILE_K):
                    stage = ring.acquire(state)
                    load(a_map, (first_k, row), a_tiles.pointer(stage.index), stage.barrier)
                    half = cl.address_space_cast(
                        b_tiles.pointer((stage.index, rank * SHARE)), "SHARED_CLUSTER"
                    )
                    load(b_map, (first_k, column + rank * SHARE), half, stage.barrier, multicast_mask=both)
                    state = state.advance()
            ring.producer_tail(state)
    else:
        cl.setmaxregister_increase(232)
        group = consumers.warpgroup_index
        for index in tiles.indices():
            sums, previous = cl.wgmma_accumulator(TILE_N), state
            for first_k in range(0, a.shape[1], TILE_K):
                stage = ring.wait(state)
                left = describe(a_tiles.pointer((stage.index, 64 * group)))
                right = describe(b_tiles[stage.index])
                sums = cl.wgmma_fence(sums)
                for k in cl.static_iter(range(TILE_K // 16)):
                    sums = cl.wgmma(
                        sums, left + 2 * k, right + 2 * k, a.dtype, accumulate=k > 0 or first_k > 0
                    )
                cl.wgmma_commit_group()
                cl.wgmma_wait_group(1)
                if first_k > 0:
                    ring.release(previous)
                previous, state = state, state.advance()
            values = cl.wgmma_wait_group(0, sums)
            ring.release(previous)
            row, column = corner(index)
            store(c_map, patches[group], consumers, row + 64 * group, column, values.astype(c.dtype))
        cl.copy_async_bulk_wait_group(0)


def matmul(a, b, c, blocks=None):
    """All rows are multiples of 16 bytes. By default there is a block for each SM."""
    blocks = blocks or cl.device_properties().multiprocessor_count // CLUSTER * CLUSTER
    cl.launch(None, blocks, None, multiply, (a, b, c))


def main() -> None:
    random = np.random.default_rng(0)
    a, b = (random.standard_normal((rows, 136)).astype(bfloat16) for rows in (200, 264))
    c = np.zeros((200, 264), bfloat16)
    matmul(a, b, c, blocks=CLUSTER)
    expected = a.astype(np.float32) @ b.astype(np.float32).T
    np.testing.assert_allclose(c.astype(np.float32), expected, rtol=2**-8, atol=1e-3)
    print("the persistent matmul is right")


if __name__ == "__main__":
    main()
