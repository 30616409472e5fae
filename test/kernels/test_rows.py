import ml_dtypes
import numpy as np
import pytest
import torch

import cudalang as cl
from cudalang.kernels import layer_norm, rms_norm, softmax
from support import array, zeros

FLOATS = [cl.float32, cl.bfloat16, cl.float16]
GUARD = 7.0

each_function = pytest.mark.parametrize("function", [softmax, rms_norm, layer_norm])
# The three share their kernels, so a simulator need not take each through every tiling.
each_function_on_a_gpu = pytest.mark.parametrize(
    "function", [softmax, rms_norm, pytest.param(layer_norm, marks=pytest.mark.gpu)]
)


def random(shape, dtype, seed=0):
    """Normal numbers, from a multiple of 128 bytes."""
    memory = zeros(int(np.prod(shape)) + 64, dtype)
    start = -memory.ctypes.data % 128 // dtype.itemsize
    values = memory[start : start + len(memory) - 64].reshape(shape)
    values[...] = 3 * np.random.default_rng(seed).standard_normal(shape)
    return values


def reference(function, x, weight=None, eps=1e-6, bias=0):
    x = x.astype(np.float64)
    with np.errstate(all="ignore"):
        if function is layer_norm:
            return reference(rms_norm, x - x.mean(-1, keepdims=True), weight, eps) + np.float64(bias)
        if function is rms_norm:
            return x / np.sqrt((x * x).mean(-1, keepdims=True) + eps) * weight.astype(np.float64)
        powers = np.exp(x - x.max(-1, keepdims=True))
        return powers / powers.sum(-1, keepdims=True)


def check(function, x, *operands, **options):
    """The result is float32's, rounded once."""
    if function is not softmax and not operands:
        weight, bias = (random(x.shape[-1], cl.dtypes.from_numpy(x.dtype), seed) for seed in (1, 2))
        operands = (weight,) if function is rms_norm else (weight, bias, 1e-6)
    in_order = (operands[0], operands[2], operands[1]) if function is layer_norm else operands
    expected, limits = reference(function, x, *in_order), ml_dtypes.finfo(x.dtype)
    actual = function(x, *operands, **options)
    assert actual.dtype == x.dtype and actual is options.get("out", actual)
    relative, absolute = float(limits.eps) / 2 + 5e-6, max(float(limits.smallest_subnormal), 2.0**-126)
    unit = 1.0
    if function is layer_norm:  # its terms can cancel, so their last bits count and not the result's
        unit = absolute + 2.0**-21 * sum(abs(each.astype(np.float64)) for each in operands[:2])
        absolute = 1.0
    np.testing.assert_allclose(actual.astype(np.float64) / unit, expected / unit, relative, absolute)
    return actual


@each_function
@pytest.mark.parametrize(
    ("dtype", "widths"), [(cl.float16, (1, 7, 15, 135)), (cl.float32, (3, 131, 511)), (cl.bfloat16, (8, 128))]
)
def test_narrow_rows(function, dtype, widths):
    for width in widths:
        check(function, random((35, width), dtype))


@each_function_on_a_gpu
@pytest.mark.parametrize(
    ("dtype", "shape"),
    [
        (cl.float32, (3, 1000)),
        (cl.bfloat16, (9, 2051)),
        (cl.float16, (2, 16_384)),
        (cl.float32, (3, 20_001)),
        (cl.bfloat16, (2, 50_257)),
        (cl.float16, (9, 10_191)),
        (cl.float32, (9, 5_099)),
        (cl.float32, (1, 131_071)),
        (cl.float32, (2, 140_001)),
    ],
)
def test_wide_rows(function, dtype, shape):
    check(function, random(shape, dtype))


@pytest.mark.gpu
@each_function
@pytest.mark.parametrize("dtype", FLOATS)
def test_many_rows_of_many_widths(function, dtype):
    for width in [64, 131, 1024, 4099, 16_384, 50_257, 100_000, 131_072, 262_144, 600_001]:
        check(function, random((cl.cdiv(2_000_000, width), width), dtype))


@pytest.mark.parametrize("function", [softmax, rms_norm])
@pytest.mark.parametrize(
    ("arch", "dtype"), [("sm_75", cl.bfloat16), ("sm_80", cl.float32), ("sm_120a", cl.float16)]
)
def test_other_targets(function, arch, dtype):
    check(function, random((2, 40_001), dtype), stream=cl.Simulator(arch))


@pytest.mark.parametrize(("largest", "width"), [(3, 40_000), (1, 20_001)])
def test_wide_rows_use_the_clusters_that_fit(largest, width, small_gpu):
    gpu = small_gpu(largest)
    for _ in range(2):
        check(softmax, random((2, width), cl.float32), stream=gpu)
    assert gpu.launched == [largest] * 2
    assert min(gpu.asked) == max(largest, 2) < max(gpu.asked)


@pytest.mark.parametrize("seed", range(3))
def test_any_interleaving_of_a_cluster(seed):
    check(softmax, random((3, 20_001), cl.float32), stream=cl.Simulator(seed=seed))


VIEWS = {
    "one axis": lambda a: a[1, 2, 0],
    "padded rows": lambda a: a[..., :40],
    "ragged rows": lambda a: a[..., 3:-2],
    "axes that do not merge": lambda a: a[:, 1:, ::2],
    "swapped leading axes": lambda a: a.transpose(2, 0, 1, 3),
    "columns": lambda a: a.transpose(0, 1, 3, 2),
    "every other column": lambda a: a[..., ::2],
    "reversed": lambda a: a[::-1, :, :, ::-1],
}


@pytest.mark.parametrize(
    ("function", "name"),
    [(softmax, name) for name in VIEWS] + [(rms_norm, "ragged rows"), (rms_norm, "columns")],
)
def test_views_and_nothing_around_them(function, name):
    view = VIEWS[name]
    x, memory = (random((2, 3, 3, 72), cl.float16) for _ in range(2))
    memory[...] = GUARD
    expected = check(function, view(x), out=view(memory)).copy()
    view(memory)[...] = GUARD
    assert (memory == GUARD).all()
    same = view(x)
    np.testing.assert_array_equal(check(function, same, out=same), expected)


def test_input_laid_out_unlike_the_output():
    x = random((3, 40), cl.float32)
    for view in (np.broadcast_to(x[0], x.shape), np.broadcast_to(x[:, :1], x.shape), x[:, 1:], x.T):
        check(softmax, view)


@each_function_on_a_gpu
@pytest.mark.parametrize("width", [20_001, 140_001])
def test_wide_rows_in_place(function, width):
    x = random((2, width), cl.float32)
    check(function, x, out=x)


@pytest.mark.parametrize(("dtype", "weight_dtype"), [(cl.bfloat16, cl.float32), (cl.float32, cl.float16)])
def test_weights_of_any_type_and_layout(dtype, weight_dtype):
    memory = random(200, weight_dtype, seed=1)
    for weight in (memory[:64], memory[:67], memory[1:65], memory[:128:2]):
        check(rms_norm, random((9, len(weight)), dtype), weight, 0.5)


@each_function
@pytest.mark.parametrize(("dtype", "width"), [(cl.float16, 15), (cl.bfloat16, 2051), (cl.float32, 20_001)])
def test_infinities_and_nans(function, dtype, width):
    x = random((6, width), dtype)
    x[0, :-2] = x[1] = -np.inf
    x[2, width // 2], x[3, -1], x[4] = np.inf, np.nan, 0
    result = check(function, x).astype(np.float32)
    assert np.isnan(result[3]).all() and np.isfinite(result[4:]).all()


@pytest.mark.parametrize("dtype", FLOATS)
def test_softmax_of_extreme_numbers(dtype):
    top = float(ml_dtypes.finfo(array([], dtype).dtype).max)
    check(softmax, array([[-top] * 3, [top, -top, top], [-top, 0, 1], [30_000, 30_001, 29_998]], dtype))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_rms_norm_of_extreme_numbers_is_torchs(dtype):
    """The squares overflow or vanish in float32."""
    sizes = torch.tensor([3e38, 1e20, 1e18, 1e-18, 1e-30, 0])
    x, weight = (sizes[:, None] * torch.linspace(-1, 1, 8)).to(dtype), torch.full((8,), 2, dtype=dtype)
    for eps in (0, 1e-6):
        expected = torch.nn.functional.rms_norm(x, (8,), weight, eps)
        torch.testing.assert_close(rms_norm(x, weight, eps, stream=cl.Simulator()), expected, equal_nan=True)


@pytest.mark.parametrize("width", [7, 1000, 20_001, 140_001])
def test_layer_norm_far_from_zero_and_with_outliers(width):
    x = random((4, width), cl.float32)
    x[0] += 1e6
    x[1], x[2, 0], x[3, -1] = 12_345.678, 1e4, -1e4
    check(layer_norm, x)


def test_layer_norm_on_the_oldest_target():
    check(layer_norm, random((2, 10_191), cl.bfloat16), stream=cl.Simulator("sm_75"))


def test_norms_without_weights():
    x, one = random((3, 40), cl.float32), np.ones(40, np.float32)
    np.testing.assert_array_equal(rms_norm(x), rms_norm(x, one))
    np.testing.assert_allclose(layer_norm(x), layer_norm(x, one, 0 * one), 1e-6)
    np.testing.assert_allclose(layer_norm(x, bias=x[0]), layer_norm(x, one, x[0]), 1e-6, 1e-6)


@pytest.mark.parametrize("dim", [0, -2, 2])
def test_softmax_along_any_axis(dim):
    x = random((3, 5, 8), cl.float32)
    np.testing.assert_allclose(
        softmax(x, dim), reference(softmax, x.swapaxes(dim, -1)).swapaxes(dim, -1), 5e-6
    )


@pytest.mark.parametrize("shape", [(0, 8), (3, 0), (2, 0, 5), (0,)])
def test_empty_input(shape):
    x = zeros(shape, cl.float32)
    assert layer_norm(x).shape == softmax(x).shape == rms_norm(x, zeros(shape[-1], cl.float32)).shape == shape


@pytest.mark.gpu
def test_torch_tensors_beyond_two_billion_elements():
    x = torch.randn((1 << 19) + 1, 4096, dtype=torch.bfloat16, device="cuda")
    torch.testing.assert_close(softmax(x)[-3:], x[-3:].softmax(-1))


X = np.zeros((4, 8), np.float32)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: softmax([1.0]), cl.TypeCheckingError, "'x': a list cannot be passed"),
        (lambda: softmax(X.astype(np.float64)), cl.TypeCheckingError, "not float64"),
        (lambda: softmax(X[0, 0, ...]), cl.InvalidValueError, "at least one axis"),
        (lambda: softmax(np.broadcast_to(X[0, 0], 1 << 31)), cl.InvalidValueError, "a row can have"),
        (lambda: softmax(X, out=X.T.copy()), cl.InvalidValueError, "'out' must have shape"),
        (lambda: softmax(X, out=X.astype(np.float16)), cl.TypeCheckingError, "'out' must hold float32"),
        (lambda: softmax(X[1:], out=X[:-1]), cl.InvalidValueError, "may overlap 'x'"),
        (lambda: rms_norm(X, X[0], out=X), cl.InvalidValueError, "may overlap 'weight'"),
        (lambda: rms_norm(X, X[0, 1:]), cl.InvalidValueError, r"'weight' must have shape \(8,\)"),
        (lambda: rms_norm(X, 2.0), cl.TypeCheckingError, "'weight' must be an array"),
        (lambda: softmax(X, 2), cl.InvalidValueError, "'dim' is 2, but 'x' has 2 axes"),
        (lambda: layer_norm(X, None, X), cl.InvalidValueError, r"layer_norm: 'bias' must have shape \(8,\)"),
        (lambda: layer_norm(X, None, X[0], out=X), cl.InvalidValueError, "may overlap 'bias'"),
        (lambda: rms_norm(X, X[0], "small"), cl.TypeCheckingError, "'eps': a str cannot be passed"),
        (lambda: rms_norm(X, X[0], -1.0), cl.InvalidValueError, "'eps' must be finite"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()
