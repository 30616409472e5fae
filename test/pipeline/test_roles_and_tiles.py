import numpy as np
import pytest

import cudalang as cl
from cudalang import pipeline
from support import run, zeros


def test_roles_split_the_block():
    @cl.kernel(thread_count=(64, 7))
    def kernel(out):
        cells, thread = cl.shared_array(448, cl.int32), cl.linear_thread_index()
        for number, role in enumerate(pipeline.warp_roles(4, 8, 1), 1):
            if role.active:
                cells[thread] = role.thread_index
                role.sync()
                mirrored = cells[thread + role.thread_count - 1 - 2 * role.thread_index]
                for at, value in enumerate(
                    [number, mirrored, role.warp_index, role.warpgroup_index, role.elect()]
                ):
                    out[at, thread] = value

    run(kernel, out := zeros((5, 448)), threads=None)
    *roles, spare = np.split(out, [128, 384, 416], axis=1)
    for number, role in enumerate(roles, 1):
        thread = np.arange(role.shape[1])
        np.testing.assert_array_equal(
            role[:4], [thread * 0 + number, thread[::-1], thread // 32, thread // 128]
        )
        assert role[4].sum() == 1
    assert not spare.any()


@cl.kernel(block_in_cluster_count=lambda cluster: cluster)
def visit(visits, order, rows, columns, band, cluster: cl.Constant):
    tiles = pipeline.TileScheduler(rows, columns, band)
    for index in tiles.indices():
        row, column = tiles.tile(index)
        cl.atomic_add(visits.pointer((row, column)), 1)
        if cl.block_index(0) % (cluster or 1) == 0:
            order[row, column] = index


@pytest.mark.parametrize("cluster", [None, pytest.param(2, marks=pytest.mark.needs("sm_90"))])
@pytest.mark.parametrize("band", [1, 3, 8])
@pytest.mark.parametrize(
    ("rows", "columns", "workers"), [(1, 1, 3), (7, 5, 4), (9, 1, 1), (2, 11, 5), (0, 3, 2)]
)
def test_every_tile_is_taken_once(rows, columns, workers, band, cluster):
    visits, order, size = zeros((12, 12)), zeros((12, 12)), cluster or 1
    run(visit, visits, order, rows, columns, band, cluster, blocks=workers * size)
    assert (visits[:rows, :columns] == size).all() and visits.sum() == rows * columns * size


def test_tiles_run_in_bands_that_turn_back():
    run(visit, zeros((5, 3)), order := zeros((5, 3)), 5, 3, 2, None, blocks=2)
    assert order.tolist() == [[0, 2, 4], [1, 3, 5], [10, 8, 6], [11, 9, 7], [12, 13, 14]]
