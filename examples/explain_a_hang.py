"""A kernel that would hang a GPU without a word, and the simulator's explanation of why."""

import numpy as np

import cudalang as cl

TILE = 64


@cl.kernel(thread_count=TILE)
def double(source, out, bytes_per_element: cl.Constant[int]):
    tile = cl.shared_array(TILE, cl.float32, alignment=128)
    full = cl.shared_array(1, cl.mbarrier)
    thread, start = cl.thread_index(0), cl.block_index(0) * TILE
    if thread == 0:
        cl.mbarrier_initialize(full.pointer(0), 1)
        cl.fence_proxy_bidirectional("ASYNC")
        cl.mbarrier_arrive_expect_transaction(full.pointer(0), TILE * bytes_per_element)
        tiles = cl.tensor_map_tiled(source, (TILE,))
        cl.copy_async_bulk_tensor_global_to_shared(tiles, (start,), tile.pointer(), full.pointer(0))
    cl.syncthreads()
    cl.mbarrier_wait_parity(full.pointer(0), 0)
    out[start + thread] = 2 * tile[thread]


def main() -> None:
    source = np.arange(4 * TILE, dtype=np.float32)
    out = np.zeros_like(source)
    simulator = cl.Simulator("sm_90a")
    try:
        cl.launch(simulator, 4, None, double, (source, out, 8))  # a float32 has 4 bytes
    except cl.DeadlockError as error:
        print(f"DeadlockError: {error}\n")
    else:
        raise AssertionError("the wrong byte count went unnoticed")

    cl.launch(simulator, 4, None, double, (source, out, 4))
    np.testing.assert_array_equal(out, 2 * source)
    print("with the right byte count, the result is right")


if __name__ == "__main__":
    main()
