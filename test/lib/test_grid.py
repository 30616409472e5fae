"""grid_sync, and the cooperative launch that it needs."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import cudalang as cl
from support import run, zeros


@cl.kernel
def rotate(values, steps):
    block = cl.block_index(1) * cl.block_count(0) + cl.block_index(0)
    at, count = block * cl.thread_count(0) + cl.thread_index(0), values.shape[0]
    for _ in range(steps):
        value = values[(at + 50) % count]
        cl.grid_sync()
        values[at] = value + 1
        cl.grid_sync()


@pytest.mark.parametrize(("blocks", "threads"), [((1, 1), 70), ((5, 3), 40), ((40, 1), 32)])
def test_each_step_sees_the_whole_of_the_last(blocks, threads):
    start = np.arange(np.prod(blocks) * threads, dtype=np.int32)
    values = start.copy()
    for _ in range(2):
        run(rotate, values, 3, blocks=blocks, threads=threads, cooperative=True)
    assert_array_equal(values, np.roll(start, -300) + 6)


@pytest.mark.needs("sm_90")
def test_with_clusters():
    values = np.arange(256, dtype=np.int32)
    run(rotate, values, 1, blocks=8, threads=32, cooperative=True, block_in_cluster_count=2)
    assert_array_equal(values, np.roll(np.arange(256), -50) + 1)


@cl.host_entry
def rotate_once(values):
    cl.launch(None, 8, 32, rotate, (values, 1), cooperative=True)


@pytest.mark.gpu
@pytest.mark.parametrize("launch", [rotate_once, rotate_once.__wrapped__], ids=["entry", "plain"])
def test_a_known_launch_is_captured_in_a_graph(launch):
    torch = pytest.importorskip("torch")
    values = torch.arange(256, dtype=torch.int32, device="cuda")
    for _ in range(3):
        launch(values)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        launch(values)
    graph.replay()
    graph.replay()
    assert_array_equal(values.cpu(), np.roll(np.arange(256), -250) + 5)


def test_the_launch_must_be_cooperative():
    with pytest.raises(cl.LaunchError, match="grid_sync(.|\n)*cooperative=True"):
        run(rotate, zeros(64), 1, blocks=2, threads=32)


def test_the_whole_grid_must_be_resident():
    limit = cl.occupancy(rotate, (zeros(1), 1), 1024).blocks
    with pytest.raises(cl.LaunchError, match=f"all its {limit + 1} blocks.*but {limit} fit"):
        run(rotate, zeros(1), 1, blocks=limit + 1, threads=1024, cooperative=True)


@pytest.mark.gpu
def test_the_largest_grid_that_fits():
    blocks = cl.occupancy(rotate, (zeros(1), 1), 256).blocks
    values = np.arange(blocks * 256, dtype=np.int32)
    run(rotate, values, 100, blocks=blocks, threads=256, cooperative=True)
    assert_array_equal(values, np.roll(np.arange(blocks * 256), -5000) + 100)
