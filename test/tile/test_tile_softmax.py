import numpy as np
import pytest
from numpy.testing import assert_allclose

import cudalang as cl
from cudalang import tile
from support import refused
from support.tiles import ARCHES, launch, loaded, ptx_of


def state(rows):
    peak, total = tile.fragment(rows, cl.float32), tile.fragment(rows, cl.float32)
    tile.fill(peak, -np.inf)
    tile.clear(total)
    return peak, total


def summing(rows, columns, dtype=cl.float32):
    """It gives the logarithm of each row's sum, and the softmax with the steps' columns added up."""

    def kernel(x, scale, lse, folded):
        (peak, total), sums = state(rows), tile.fragment((rows, columns), cl.float32)
        tile.clear(sums)
        for step in range(len(x)):
            scores = loaded(x[step], (rows, columns))
            weights = tile.softmax_step(scores, peak, total, sums, scale=scale, dtype=dtype)
            sums += weights.astype(cl.float32)
        tile.copy(peak + cl.log(total), lse)
        tile.copy(sums / total[:, None], folded)

    return kernel


def check(x, scale, dtype=cl.float32, tolerance=1e-4, **options):
    lse, folded = np.zeros(x.shape[1], np.float32), np.zeros(x.shape[1:], np.float32)
    launch(summing(*folded.shape, dtype), x.astype(np.float32), scale, lse, folded, **options)
    scaled = (x.astype(np.float32) * np.float32(scale)).astype(float)
    with np.errstate(invalid="ignore", divide="ignore"):
        weights = np.exp(scaled - (peak := scaled.max((0, 2), keepdims=True)))
        total = weights.sum((0, 2))
        assert_allclose(folded, weights.sum(0) / total[:, None], rtol=tolerance, atol=tolerance / 100)
        is_finite = np.isfinite(peak.ravel())
        assert_allclose(lse[is_finite], (peak.ravel() + np.log(total))[is_finite], rtol=1e-6, atol=1e-4)
    return lse


def normal(*shape):
    return np.random.default_rng(0).normal(size=shape)


STEPS = np.arange(6)[:, None, None]


@pytest.mark.parametrize("shape", [(16, 32), (2, 512), (5, 21), (7, 1), (1, 40)])
@pytest.mark.parametrize(
    ("offsets", "scale"),
    [(0, 1.0), (4 * STEPS, 1.0), (90 * STEPS, 1.0), (-90 * STEPS, -0.5), (0, 1e20), (-4000, 1.0)],
)
def test_it_is_the_softmax_however_the_scores_grow(shape, offsets, scale):
    check(normal(6, *shape) + offsets, scale)


@pytest.mark.parametrize(("dtype", "tolerance"), [(cl.float16, 1e-3), (cl.float8_e4m3fn, 0.1)])
def test_weights_stay_in_the_range_of_their_type(dtype, tolerance):
    check(normal(6, 16, 32) + 2.5 * STEPS, 1.0, dtype, tolerance, arch="sm_90a")


def test_hidden_scores_and_nans_keep_to_their_rows():
    x = normal(6, 16, 32)
    x[:3, 0] = x[3:, 1] = x[:, 2] = -np.inf
    x[4, 3, 5], x[2, 4, 6] = np.nan, np.inf
    assert check(x, 1.0)[2] == -np.inf


@pytest.mark.needs("sm_80")
@pytest.mark.parametrize("arch", ARCHES)
def test_a_product_makes_the_scores_and_another_fragment_has_the_sums(arch):
    across = tile.Layout((128, 16), [(16, 1, 1), (8, 0, 1)], [(16, 0, 8)])

    def kernel(q, keys, out):
        left, right = tile.shared((128, 16), q.dtype), tile.shared((16, 16), q.dtype)
        scores, sums = (
            tile.fragment((128, 16), cl.float32),
            tile.fragment((128, 16), cl.float32, layout=across),
        )
        peak, total = state(128)
        tile.copy(q, left)
        tile.clear(sums)
        for step in tile.pipelined(len(keys)):
            tile.copy(keys, right, origin=(step, 0, 0))
            tile.gemm(left, right, scores, clear_accum=True)
            weights = tile.softmax_step(scores, peak, total, sums)
            sums += weights
        tile.copy(sums / total[:, None], out)

    q, keys = normal(128, 16).astype(np.float16), (normal(6, 16, 16) * (1 + STEPS)).astype(np.float16)
    launch(kernel, q, keys, out := np.zeros((128, 16), np.float32), threads=128, arch=arch)
    weights = np.exp(q.astype(float) @ keys)
    assert_allclose(out, weights.sum(0) / weights.sum((0, 2))[:, None], atol=1e-4)


def test_the_usual_step_has_no_shuffle():
    x, lse = np.zeros((6, 16, 32), np.float32), np.zeros(16, np.float32)
    ptx = ptx_of(summing(16, 32), x, 1.0, lse, x[0].copy())
    first, second = (at for at, line in enumerate(ptx.splitlines()) if "vote.sync" in line)
    between = "".join(ptx.splitlines()[first:second])
    assert "ex2" in between and "shfl" not in between and "max" not in between


@pytest.mark.parametrize(
    ("message", "misuse"),
    [
        ("scores must be a float32 matrix", lambda f, p, t: tile.softmax_step(f.astype(cl.float16), p, t)),
        ("peak must be a float32 vector", lambda f, p, t: tile.softmax_step(f, f, t)),
        ("total has 4 rows", lambda f, p, t: tile.softmax_step(f, p, t[:4])),
        ("each of sums has 4 rows", lambda f, p, t: tile.softmax_step(f, p, t, f[:4])),
        ("different fragments", lambda f, p, t: tile.softmax_step(f, p, p)),
        ("different fragments", lambda f, p, t: tile.softmax_step(f, p, t, f)),
        ("dtype must be one of", lambda f, p, t: tile.softmax_step(f, p, t, dtype=cl.int32)),
        ("scale", lambda f, p, t: tile.softmax_step(f, p, t, scale=p)),
    ],
)
def test_misuse_is_refused(message, misuse):
    def kernel(x):
        misuse(loaded(x, (8, 8)), *state(8))

    with refused(cl.CudaLangError, message, at="lambda f, p, t"):
        ptx_of(kernel, np.zeros((8, 8), np.float32))
