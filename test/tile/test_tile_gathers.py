"""Copies of listed rows, and stores that overlap the next iteration."""

import re

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import cudalang as cl
from cudalang import tile
from support import refused
from support.tiles import ARCHES, launch, numbers, ptx_of

ROWS = np.array([7, -1, 0, 29, 30, 12, -5, 3, 2**31 - 1, 21, 8, 1, 15], np.int32)
IS_INSIDE = (ROWS >= 0) & (ROWS < 30)


def held(kind, shape, dtype):
    return (tile.shared if kind == "shared" else tile.fragment)(shape, dtype)


def listed(kind, rows):
    if kind == "array":
        return rows
    f = tile.fragment(16, rows.dtype)
    tile.copy(rows, f, fill=-1)
    return f


@pytest.mark.parametrize("arch", ARCHES[:2])
@pytest.mark.parametrize(
    ("kind", "rows_kind", "width", "fill", "index_type"),
    [
        ("shared", "array", 40, 0, np.int32),
        ("shared", "fragment", 24, 9, np.int64),
        ("shared", "array", 13, 0, np.int64),
        ("fragment", "array", 24, 9, np.int32),
        ("fragment", "fragment", 40, 0, np.int32),
    ],
)
def test_rows_are_gathered(kind, rows_kind, width, fill, index_type, arch):
    def kernel(x, rows, out):
        t = held(kind, (16, 24), x.dtype)
        tile.copy(x, t, origin=(1, 2, 8), rows=listed(rows_kind, rows), fill=fill)
        tile.copy(t, out)

    x, rows = numbers((2, 30, width), np.float16), ROWS.astype(index_type)
    rows[rows > 100] = np.iinfo(index_type).max // 2 + 1
    launch(kernel, x, rows, out := np.ones((16, 24), np.float16), arch=arch)
    expected = np.full((18, 40), fill, np.float16)
    expected[: len(rows), :width][IS_INSIDE] = x[1, ROWS[IS_INSIDE]]
    assert_array_equal(out, expected[2:, 8:32])


@pytest.mark.parametrize("specialized", [False, True])
@pytest.mark.parametrize(("height", "moves"), [(16, True), (16, False), (320, True), (320, False)])
def test_a_pipelined_gather_may_have_other_rows_in_each_iteration(height, moves, specialized):
    def kernel(x, rows, out):
        t = tile.shared((height, 64), x.dtype)
        for step in tile.pipelined(3, warp_specialize=specialized):
            tile.copy(x, t, origin=(step * height if moves else 0, 8 * step), rows=rows)
            tile.copy(t, out, origin=(step, 0, 0))

    x, rows = numbers((50, 80), np.float16), abs(numbers(3 * height, limit=49))
    launch(kernel, x, rows, out := np.zeros((3, height, 64), np.float16))
    assert_array_equal(out, [x[rows[at * height * moves :][:height], 8 * at :][:, :64] for at in range(3)])


@pytest.mark.parametrize("kind", ["shared", "fragment"])
@pytest.mark.parametrize("dtype", [np.float32, np.int16])
def test_the_rows_of_a_vector_are_its_elements(kind, dtype):
    def kernel(x, rows, gathered, scattered):
        t = held(kind, 256, x.dtype)
        tile.copy(x, t, origin=0, rows=rows)
        tile.copy(t, gathered)
        tile.copy(t, scattered, origin=0, rows=rows)

    x, rows = numbers(256, dtype), np.random.default_rng(0).permutation(256)
    launch(kernel, x, rows, gathered := np.zeros_like(x), scattered := np.zeros_like(x))
    assert_array_equal([gathered, scattered], [x[rows], x])


@pytest.mark.parametrize("kind", ["shared", "fragment"])
@pytest.mark.parametrize("reduce", [None, "add"])
def test_rows_are_scattered(kind, reduce):
    def kernel(x, rows, out):
        t = held(kind, (16, 32), x.dtype)
        tile.copy(x, t)
        for _ in range(2):
            tile.copy(t, out, rows=rows, reduce=reduce)

    x, out = numbers((16, 20), np.float32), numbers((30, 20), np.float32, 1)
    expected = out.copy()
    chosen = x[: len(ROWS)][IS_INSIDE]
    expected[ROWS[IS_INSIDE]] = expected[ROWS[IS_INSIDE]] + 2 * chosen if reduce else chosen
    launch(kernel, x, ROWS, out)
    assert_array_equal(out, expected)
    assert re.search(r"(st|red)\.\S*v4", ptx_of(kernel, x, ROWS, out))


def test_single_elements_are_gathered():
    def kernel(x, rows, out):
        f = tile.fragment(13, x.dtype)
        tile.copy(x, f, rows=rows)
        tile.copy(f, out)

    launch(kernel, x := numbers(30), ROWS, out := np.ones(13, np.int32))
    assert_array_equal(out, np.where(IS_INSIDE, x[ROWS % 30], 0))


@pytest.mark.needs("sm_80")
@pytest.mark.parametrize("specialized", [False, True])
def test_a_gather_runs_ahead(specialized):
    def kernel(x, rows, w, out):
        a, b = tile.shared((64, 32), x.dtype), tile.shared((32, 16), x.dtype)
        sums = tile.fragment((64, 16), cl.float32)
        tile.clear(sums)
        for k in tile.pipelined(4, stages=3, warp_specialize=specialized):
            tile.copy(x, a, origin=(0, 32 * k), rows=rows)
            tile.copy(w, b, origin=(32 * k, 0))
            tile.gemm(a, b, sums)
        tile.copy(sums, out, origin=(0, 0))

    x, w = numbers((30, 128), np.float16, limit=3), numbers((128, 16), np.float16, 1, 3)
    launch(kernel, x, ROWS, w, out := np.ones((13, 16), np.float32), threads=128)
    assert_array_equal(out, IS_INSIDE[:, None] * (x[ROWS % 30] @ w))


def by_fragment_in_producers(x, rows):
    t, f = tile.shared((16, 16), x.dtype), listed("fragment", rows)
    for _ in tile.pipelined(2, warp_specialize=True):
        tile.copy(x, t, rows=f)


@pytest.mark.parametrize(
    ("kernel", "message", "at"),
    [
        (
            lambda x, rows: tile.copy(x, tile.shared((16, 16), x.dtype), rows=x),
            "one axis of signed",
            "rows=x",
        ),
        (lambda x, rows: tile.copy(x, tile.shared(16, x.dtype), rows=rows), "does not match", "rows=rows"),
        (lambda x, r: tile.copy(x, tile.shared((16, 16), x.dtype), rows=r, method="tma"), "gather", "tma"),
        (by_fragment_in_producers, "not a fragment", "rows=f"),
    ],
)
def test_misuse(kernel, message, at):
    with refused(cl.CudaLangError, message, at=at):
        ptx_of(kernel, numbers((16, 16)), ROWS)


def test_more_rows_than_the_tile_has_need_an_origin():
    with pytest.raises(cl.CudaLangError, match="longer on axis 0"):
        launch(lambda x, rows: tile.copy(x, tile.shared((8, 16), x.dtype), rows=rows), numbers((4, 16)), ROWS)


@pytest.mark.needs("sm_90")
@pytest.mark.parametrize("reduce", [None, "add"])
def test_a_store_in_a_loop_is_waited_for_when_its_tile_is_written_again(reduce):
    def kernel(x, out):
        f, t = tile.fragment((16, 32), x.dtype), tile.shared((16, 32), x.dtype)
        for k in range(len(x) // 16):
            tile.copy(x, f, origin=(16 * k, 0))
            tile.copy(f * 2, t)
            tile.copy(t, out, origin=(16 * k, 0), reduce=reduce)
        tile.clear(t)

    x = numbers((80, 32), np.float32)
    for seed in (None, 1):
        launch(kernel, x, out := np.zeros_like(x), seed=seed)
        assert_array_equal(out, 2 * x)
    ptx = re.sub("//.*", "", ptx_of(kernel, x, out))
    assert re.findall(r"wait_group\.read|commit_group", ptx)[:2] == ["wait_group.read", "commit_group"]
