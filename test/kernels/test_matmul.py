import numpy as np
import pytest
import torch

import cudalang as cl
from cudalang import kernels
from cudalang.kernels.matmul import wgmma
from cudalang.kernels.matmul.tiling import choose_tiling
from cudalang.kernels.matmul.wgmma import WgmmaTiling
from cudalang.sim.instructions.tensor_cores import fragments
from support import ON_GPU, array, run, zeros

pytestmark = pytest.mark.needs("sm_80")


def operands(m, n, k, dtype=cl.bfloat16, layout="CC"):
    """Small integers, whose products are exact in float32."""
    random = np.random.default_rng(m * n + k)
    a, b = (array(random.integers(-3, 4, shape), dtype) for shape in ((m, k), (k, n)))
    return np.asarray(a, order=layout[0]), np.asarray(b, order=layout[1])


def product(a, b):
    return a.astype(np.float32) @ b.astype(np.float32)


def assert_rounded(actual, exact):
    np.testing.assert_array_equal(actual.astype(np.float32), exact.astype(actual.dtype).astype(np.float32))


@pytest.mark.parametrize("layout", ["CC", "CF", "FC", "FF"])
def test_either_operand_in_either_order(layout):
    a, b = operands(136, 72, 200, cl.float16 if layout == "FC" else cl.bfloat16, layout)
    out = kernels.matmul(a, b)
    assert out.dtype == a.dtype
    assert_rounded(out, product(a, b))


@pytest.mark.parametrize("shape", [(1, 1, 1), (67, 35, 131), (3, 0, 8), (0, 5, 8), (5, 3, 0)], ids=str)
def test_any_shape(shape):
    a, b = operands(*shape)
    assert_rounded(kernels.matmul(a, b), product(a, b))


def test_strided_views_and_a_wider_result():
    a, b = operands(80, 50, 90)
    a, b, surroundings = a[::2, ::-3], b[:30, 1:], np.full((42, 100), 7, np.float32)
    out = surroundings[1:41, 1:99:2]
    assert kernels.matmul(a, b, out=out) is out
    assert_rounded(out, product(a, b))
    out[:] = 7
    assert (surroundings == 7).all()


def test_the_padding_after_each_row_is_left_alone():
    (a, b), padded = operands(20, 13, 16), array(np.full((20, 16), 7), cl.bfloat16)
    assert_rounded(kernels.matmul(a, b, out=padded[:, :13]), product(a, b))
    assert (padded[:, 13:] == 7).all()


@pytest.mark.needs("sm_89")
@pytest.mark.parametrize("layout", ["CF", "FC"])
def test_fp8(layout):
    a, b = operands(70, 48, 160, cl.float8_e4m3fn, layout)
    b = b.astype(cl.dtypes.numpy_dtype(cl.float8_e5m2), order="K")
    out = kernels.matmul(a, b)
    assert out.dtype.name == "bfloat16"
    assert_rounded(out, product(a, b))


@pytest.fixture
def short_sums(monkeypatch):
    """Makes the simulator's tensor cores drop the last ten bits of each sum, as real ones do for fp8."""
    bits_of = fragments.bits_of
    monkeypatch.setattr(fragments, "bits_of", lambda *arguments: bits_of(*arguments) >> 10 << 10)


@pytest.mark.needs("sm_89")
@pytest.mark.parametrize("arch", [None, "sm_89"])
def test_long_fp8_sums_keep_their_accuracy(arch, short_sums):
    random = np.random.default_rng(0)
    a, b = (array(random.random((16, 4096)), cl.float8_e4m3fn) for _ in range(2))
    out = kernels.matmul(a, b.T, out=zeros((16, 16), cl.float32), stream=arch and cl.Simulator(arch))
    np.testing.assert_allclose(out, product(a, b.T), rtol=1e-3)


def add_and_count(value, row, column, c, calls):
    calls[row, column] += 1
    return value + c[row, column]


@pytest.mark.parametrize(
    ("shape", "dtype", "arch"),
    [((70, 72), cl.bfloat16, None), ((70, 40), cl.float32, None), ((70, 72), cl.bfloat16, "sm_80")],
    ids=str,
)
def test_the_epilogue_sees_each_element_once_and_may_read_the_result(shape, dtype, arch):
    (a, b), c, calls = operands(*shape, 24), array(np.full(shape, 3), dtype), zeros(shape)
    stream = arch and cl.Simulator(arch)
    kernels.matmul(a, b, epilogue=add_and_count, epilogue_args=(c, calls), out=c, stream=stream)
    assert_rounded(c, product(a, b) + 3)
    assert (calls == 1).all()


@pytest.mark.parametrize("k", [64, 0])
def test_epilogues(k):
    def add_bias(value, row, column, bias, scale):
        return value * scale + bias[column] if row % 2 else 0.0

    (a, b), bias = operands(70, 40, k), np.arange(40, dtype=np.float32)
    assert_rounded(kernels.matmul(a, b, epilogue=lambda x: max(x, 1.0)), np.maximum(product(a, b), 1))
    expected = (product(a, b) * 0.5 + bias) * (np.arange(70) % 2)[:, None]
    assert_rounded(kernels.matmul(a, b, epilogue=add_bias, epilogue_args=(bias, 0.5)), expected)


@pytest.mark.needs("sm_90a")
@pytest.mark.parametrize(
    ("tiling", "layout"),
    [
        (WgmmaTiling(2, 256, 2, overlap_stores=True), "CC"),
        (WgmmaTiling(2, 176, 2, overlap_stores=True), "FF"),
        (WgmmaTiling(2, 208, 1), "CC"),
        (WgmmaTiling(3, 192, 2), "CF"),
    ],
    ids=str,
)
def test_one_cluster_works_through_several_tiles(tiling, layout):
    a, b = operands(392 if tiling.warpgroups == 3 else 264, 264, 264, layout=layout)
    out, k_major = zeros((len(a), 264), cl.bfloat16), (layout[0] == "C", layout[1] == "F")
    run(wgmma.gemm, a, b, out, (), None, k_major, tiling, True, blocks=tiling.cluster, threads=None)
    assert_rounded(out, product(a, b))


@pytest.mark.needs("sm_90a")
@pytest.mark.parametrize(
    "tiling", [WgmmaTiling(3, 160, 2, strips=2), WgmmaTiling(2, 128, 1, True, strips=1)], ids=str
)
def test_fp8_tiles_are_promoted_in_strips(tiling):
    (a, b), out = operands(200, 168, 272, cl.float8_e4m3fn, "CF"), zeros((200, 168), cl.bfloat16)
    run(wgmma.gemm, a, b, out, (), None, (True, True), tiling, True, blocks=tiling.cluster, threads=None)
    assert_rounded(out, product(a, b))


def test_tilings_fill_the_gpu():
    large, small = (choose_tiling(size, size, size // 64, 132, True, False, 2)[0] for size in (8192, 512))
    assert (large.rows, large.columns, large.cluster, large.overlap_stores) == (128, 256, 2, True)
    assert small.rows * small.columns <= 64 * 64


@pytest.mark.parametrize(("largest", "multiprocessors"), [(2, 2), (1, 2), (2, 1)])
def test_clusters_only_where_they_fit(largest, multiprocessors, small_gpu):
    (a, b), gpu = operands(256, 528, 8), small_gpu(largest, multiprocessors)
    assert_rounded(kernels.matmul(a, b, stream=gpu), product(a, b))
    assert gpu.launched == [min(largest, multiprocessors)]


@pytest.mark.parametrize("arch", ["sm_80", "sm_120a"])
def test_targets_without_wgmma(arch):
    a, b = operands(70, 35, 50)
    assert_rounded(kernels.matmul(a, b, stream=cl.Simulator(arch)), product(a, b))


def test_torch_tensors():
    device, size = ("cuda", 3000) if ON_GPU else ("cpu", 40)
    a, b = (torch.randn(size, size, dtype=torch.bfloat16, device=device) for _ in range(2))
    out, exact = kernels.matmul(a, b.T), a.double() @ b.T.double()
    assert (out.dtype, out.device) == (a.dtype, a.device)
    torch.testing.assert_close(out.double(), exact, rtol=2**-8, atol=1e-3)


A, B = operands(8, 8, 8)


@pytest.mark.parametrize(
    ("arguments", "options", "error", "message"),
    [
        ((A, B[:4]), {}, cl.InvalidValueError, r"\(8, 8\) and \(4, 8\)"),
        ((A[0, 0, ...], B), {}, cl.InvalidValueError, "'a' must have at least one axis"),
        ((A, B.astype(np.float32)), {}, cl.TypeCheckingError, "'b' must hold bfloat16"),
        ((A, B.astype(np.float16)), {}, cl.TypeCheckingError, "but 'b' holds float16"),
        ((A, [[1]]), {}, cl.TypeCheckingError, "'b': a list cannot be passed"),
        ((A, B), {"out": A}, cl.InvalidValueError, "may overlap 'a'"),
        ((A, B), {"out": np.zeros((8, 4), np.float32)}, cl.InvalidValueError, "'out' must have shape"),
        ((A, B), {"epilogue": 3}, cl.TypeCheckingError, "must be a function"),
        ((A, B), {"epilogue_args": (1,)}, cl.TypeCheckingError, "need an epilogue"),
    ],
)
def test_unsupported_input(arguments, options, error, message):
    with pytest.raises(error, match=message):
        kernels.matmul(*arguments, **options)


def test_unsupported_target():
    with pytest.raises(cl.UnsupportedFeatureError, match=r"needs compute capability 8\.0"):
        kernels.matmul(A, B, stream=cl.Simulator("sm_75"))
