"""cp.async fills one buffer while the block works on the other. An mbarrier says when a buffer is full."""

import numpy as np

import cudalang as cl

THREADS = 128
CHUNK = THREADS * 4  # each thread copies 16 bytes


@cl.kernel(thread_count=THREADS)
def reverse_chunks(x, out):
    """Reverse each chunk, so that every thread reads what another has copied."""
    buffers = cl.shared_array((2, CHUNK), cl.float32, alignment=16)
    full = cl.shared_array(2, cl.mbarrier)
    thread, chunks = cl.thread_index(0), x.shape[0] // CHUNK
    if thread < 2:
        cl.mbarrier_initialize(full.pointer(thread), THREADS)
    cl.syncthreads()

    def start_loading(chunk):
        source = x.pointer(chunk * CHUNK + thread * 4)
        cl.copy_async_global_to_shared(buffers.pointer((chunk % 2, thread * 4)), source, 16)
        cl.copy_async_mbarrier_arrive_no_increment(full.pointer(chunk % 2))

    if chunks > 0:
        start_loading(0)
    for chunk in range(chunks):
        if chunk + 1 < chunks:
            start_loading(chunk + 1)
        cl.mbarrier_wait_parity(full.pointer(chunk % 2), chunk // 2 % 2)
        for i in range(thread, CHUNK, THREADS):
            out[chunk * CHUNK + i] = buffers[chunk % 2, CHUNK - 1 - i]
        cl.syncthreads()  # the next iteration refills this buffer


def main() -> None:
    x = np.random.default_rng(0).random(7 * CHUNK, np.float32)
    out = np.zeros_like(x)
    cl.launch(None, 1, None, reverse_chunks, (x, out))
    np.testing.assert_array_equal(out.reshape(-1, CHUNK), x.reshape(-1, CHUNK)[:, ::-1])
    print("the double buffer is right")


if __name__ == "__main__":
    main()
