"""Ordinary kernels, written the ordinary way. simt_kernels.cu has the same ones in CUDA C++."""

import cudalang as cl

THREADS = 256
TILE = 32
ROWS_PER_PASS = 8
BINS = 256


@cl.kernel
def saxpy(a, x, y):
    i = cl.block_index(0) * cl.thread_count(0) + cl.thread_index(0)
    if i < x.shape[0]:
        y[i] = a * x[i] + y[i]


@cl.kernel
def reduction(x, total):
    warp_sums = cl.shared_array(THREADS // 32, cl.float32)
    thread = cl.thread_index(0)
    partial = 0.0
    for i in range(cl.block_index(0) * THREADS + thread, x.shape[0] // 4, cl.block_count(0) * THREADS):
        partial += x.pointer(i * 4).load(count=4).reduce("add")
    for distance in (16, 8, 4, 2, 1):
        partial += cl.shfl_down_sync(partial, distance)
    if thread % 32 == 0:
        warp_sums[thread // 32] = partial
    cl.syncthreads()
    if thread == 0:
        for warp in range(1, THREADS // 32):
            partial += warp_sums[warp]
        cl.atomic_add(total.pointer(), partial, memory_order="RELAXED")


@cl.kernel
def transpose(source, out):
    tile = cl.shared_array((TILE, TILE + 1), cl.float32)
    rows, columns = source.shape
    top, left, x, y = (
        cl.block_index(1) * TILE,
        cl.block_index(0) * TILE,
        cl.thread_index(0),
        cl.thread_index(1),
    )
    for dy in cl.static_iter(range(0, TILE, ROWS_PER_PASS)):
        if top + y + dy < rows and left + x < columns:
            tile[y + dy, x] = source[top + y + dy, left + x]
    cl.syncthreads()
    for dy in cl.static_iter(range(0, TILE, ROWS_PER_PASS)):
        if left + y + dy < columns and top + x < rows:
            out[left + y + dy, top + x] = tile[x, y + dy]


@cl.kernel
def histogram(data, counts):
    local = cl.shared_array(BINS, cl.int32)
    thread = cl.thread_index(0)
    local[thread] = 0
    cl.syncthreads()
    for i in range(cl.block_index(0) * BINS + thread, data.shape[0], cl.block_count(0) * BINS):
        cl.atomic_add(local.pointer(data[i]), 1, memory_order="RELAXED")
    cl.syncthreads()
    cl.atomic_add(counts.pointer(thread), local[thread], memory_order="RELAXED")


@cl.kernel
def n_body(bodies, accelerations):
    tile = cl.shared_array((THREADS, 4), cl.float32)
    thread = cl.thread_index(0)
    i = cl.block_index(0) * THREADS + thread
    own = bodies.pointer(i).load(count=4)
    ax = ay = az = 0.0
    for first in range(0, bodies.shape[0], THREADS):
        tile.pointer(thread).store(bodies.pointer(first + thread).load(count=4))
        cl.syncthreads()
        for j in range(THREADS):
            other = tile.pointer(j).load(count=4)
            dx, dy, dz = other[:3] - own[:3]
            inverse = cl.rsqrt(dx * dx + dy * dy + dz * dz + 0.01)
            pull = other[3] * inverse * inverse * inverse
            ax, ay, az = ax + dx * pull, ay + dy * pull, az + dz * pull
        cl.syncthreads()
    accelerations.pointer(i).store(cl.Vector(ax, ay, az, 0.0))


@cl.kernel
def matmul(a, b, c):
    a_tile, b_tile = cl.shared_array((TILE, TILE), cl.float32), cl.shared_array((TILE, TILE), cl.float32)
    x, y = cl.thread_index(0), cl.thread_index(1)
    row, column = cl.block_index(1) * TILE + y, cl.block_index(0) * TILE + x
    total = 0.0
    for first in range(0, a.shape[1], TILE):
        a_tile[y, x] = a[row, first + x]
        b_tile[y, x] = b[first + y, column]
        cl.syncthreads()
        for k in range(TILE):
            total += a_tile[y, k] * b_tile[k, x]
        cl.syncthreads()
    c[row, column] = total
