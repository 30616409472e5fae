import numpy as np
import pytest

import cudalang as cl
from cudalang.kernels import attention
from cudalang.kernels.attention.hopper import attention_kernel
from cudalang.kernels.attention.tiling import Config, choose_config, plan_schedule
from support import array, compile_for, run, zeros

pytestmark = [
    pytest.mark.needs("sm_90a"),
    pytest.mark.filterwarnings("error::cudalang.errors.CudaLangWarning"),
]
BF16, FP16 = cl.bfloat16, cl.float16
in_both_kernels = pytest.mark.parametrize("queries", [30, 40])  # up to 32 go to the one for decoding


def operands(queries, keys, dim=64, dtype=BF16, heads=1, key_heads=1, batch=1):
    random = np.random.default_rng(queries * keys + dim)
    sizes = (heads, queries), (key_heads, keys), (key_heads, keys)
    return [array(random.normal(size=(batch, *size, dim)), dtype) for size in sizes]


def assert_attends(out, q, k, v, causal=False, scale=None):
    """Rounding the weights and rounding the result each cost half a unit of the weighted magnitudes."""
    assert out.dtype == q.dtype
    epsilon = 2.0**-10 if q.dtype == np.float16 else 2.0**-7
    q, k, v = (x.astype(np.float64).repeat(q.shape[1] // x.shape[1], 1) for x in (q, k, v))
    scores = q @ k.swapaxes(2, 3) * (q.shape[3] ** -0.5 if scale is None else scale)
    if causal:
        scores = np.where(np.tri(*scores.shape[2:], dtype=bool), scores, -np.inf)
    weights = np.exp(scores - scores.max(3, keepdims=True))
    weights /= weights.sum(3, keepdims=True)
    np.testing.assert_array_less(abs(out.astype(np.float64) - weights @ v), epsilon * weights @ abs(v) + 1e-6)


@pytest.mark.parametrize(
    ("dim", "causal", "dtype"), [(64, False, BF16), (64, True, BF16), (128, False, BF16), (128, True, FP16)]
)
def test_lengths_on_and_off_the_tiles(dim, causal, dtype):
    for lengths in (1, 1), (192, 128), (70, 300), (330, 129):
        q, k, v = operands(*lengths, dim, dtype)
        assert_attends(attention(q, k, v, causal), q, k, v, causal)


@pytest.mark.parametrize(("dim", "causal", "groups"), [(64, True, 3), (64, False, 3), (128, True, 2)])
def test_few_blocks_take_many_tiles_in_any_interleaving(dim, causal, groups):
    for seed, heads, length in (1, 2, 330 if causal else 170), (2, 3, 140):
        q, k, v = operands(length, 270 if seed == 1 else length, dim, heads=heads)
        assert choose_config(q.shape, seed, causal, False).groups == groups
        simulator = cl.Simulator("sm_90a", seed=seed, multiprocessor_count=seed)
        assert_attends(attention(q, k, v, causal, stream=simulator), q, k, v, causal)


@cl.kernel
def list_tiles(schedule, visits, costs, config: cl.Constant[Config]):
    for turn in range(schedule.tile_count(config)):
        row, head, batch = schedule.tile(turn, config)
        cl.atomic_add(visits.pointer((batch, head, row // config.rows)), 1)
        costs[cl.block_index(0)] += config.blocks_seen(row + config.rows, visits.shape[2] * config.rows)


@pytest.mark.parametrize("causal", [False, True])
def test_the_schedule_deals_each_tile_once_and_evenly(causal):
    config = Config(128, causal)
    for shape in (1, 1, 1), (3, 5, 7), (2, 9, 8), (1, 37, 1), (1, 2, 45), (1, 12, 3):
        schedule = plan_schedule((*shape[:2], shape[2] * config.rows, 128), 1, 6, config)
        visits, costs = zeros(shape), zeros(schedule.blocks.value)
        run(list_tiles, schedule, visits, costs, config, blocks=len(costs))
        assert (visits == 1).all()
        assert 0 < costs.min() >= costs.max() - shape[2]


def test_grouped_heads_in_transposed_views():
    q, k, v = (
        x.swapaxes(1, 2).copy().swapaxes(1, 2) for x in operands(40, 50, heads=4, key_heads=2, batch=2)
    )
    surroundings = np.full((2, 42, 4, 80), 7, q.dtype)
    out = surroundings[:, 1:41, :, 8:72].swapaxes(1, 2)
    assert attention(q, k, v, out=out) is out
    assert_attends(out, q, k, v)
    out[:] = 7
    assert (surroundings == 7).all()


@in_both_kernels
def test_views_that_tma_cannot_read_or_write(queries):
    q, k, v = operands(queries, 30, 128, heads=2)
    q, k, v = q[..., ::2], k[..., 1:65], np.broadcast_to(v[..., :64], (1, 2, 30, 64))
    k = np.broadcast_to(k, v.shape)
    out = np.zeros(q.shape, q.dtype)[:, :, ::-1]
    assert_attends(attention(q, k, v, out=out), q, k, v)


@pytest.mark.parametrize(("dim", "causal", "dtype"), [(64, False, BF16), (128, True, FP16)])
def test_scores_that_leap_between_blocks(dim, causal, dtype):
    """Steps on both sides of what a weight can hold, up and down, and beyond float32's range."""
    q, k, v = operands(390, 520, dim, dtype)
    q[..., 0] = np.linspace(-30, 30, 390) ** 3 / 900
    k[..., 0] = np.arange(520) // 100 * 32
    assert_attends(attention(q, k, v, causal), q, k, v, causal)


@pytest.mark.parametrize(
    ("dtype", "causal", "size"), [(FP16, True, 12_000), (FP16, True, 20_000), (BF16, False, -3e17)]
)
def test_huge_equal_scores_weigh_all_keys_alike(dtype, causal, size):
    q, k, v = operands(140, 300, 128, dtype)
    q[:], k[:] = size, abs(size)
    assert_attends(attention(q, k, v, causal), 0 * q, k, v, causal)


def test_small_differences_between_huge_scores():
    q, k, v = operands(40, 400)
    q[:], k[:] = np.sign(q), np.sign(k)  # so that the scores are exact in float32
    q[..., 0], k[..., 0] = 2048 * (np.arange(40) % 3 - 1), 2048
    assert_attends(attention(q, k, v, scale=0.7), q, k, v, scale=0.7)


@in_both_kernels
def test_a_scale_of_zero_levels_any_scores(queries):
    q, k, v = operands(queries, 200)
    q *= 1e35
    assert_attends(attention(q, k, v, scale=0), q, k, v, scale=0)


@pytest.mark.parametrize("scale", [0, 0.5, -0.3, 1e8, -3e37, 1e300])
@in_both_kernels
def test_scale(scale, queries):
    q, k, v = operands(queries, 200)
    assert_attends(attention(q, k, v, scale=scale), q, k, v, scale=scale)


@in_both_kernels
def test_a_nan_spoils_only_its_own_row(queries):
    q, k, v = operands(queries, 400)
    q[0, 0, 3, 5] = np.nan
    out = attention(q, k, v)
    assert np.isnan(out[0, 0, 3].astype(np.float32)).all()
    assert_attends(np.delete(out, 3, 2), np.delete(q, 3, 2), k, v)


def test_empty_inputs():
    assert attention(*operands(0, 5)).shape == (1, 1, 0, 64)
    assert attention(*operands(3, 5, batch=0)).shape == (0, 1, 3, 64)
    q, k, v = operands(3, 0)
    assert not attention(q, k, v, out=np.ones_like(q)).any()


@pytest.mark.parametrize("dim", [64, 128])
@pytest.mark.parametrize("is_large", [False, True])
def test_nothing_spills(dim, is_large):
    q, k, v = operands(512, 512, dim)
    if is_large:  # it is only described, never read
        q = k = v = np.lib.stride_tricks.as_strided(q, strides=(2**40, *q.strides[1:]))
    config = choose_config(q.shape, 1, causal=True, negate=False)
    result = compile_for(
        "sm_90a", attention_kernel, q, k, v, q, None, 1.0, plan_schedule(q.shape, 1, 4, config), config
    )
    assert result.resources.spill_store_bytes == result.resources.local_bytes == 0


def test_refusals():
    q, k, v = operands(8, 8, heads=3, key_heads=3)
    for error, message, arguments, options in [
        (cl.TypeCheckingError, "'q' must hold", (q.astype(np.float32), k, v), {}),
        (cl.TypeCheckingError, "'v' must hold bfloat16", (q, k, v.astype(np.float16)), {}),
        (cl.InvalidValueError, "4 axes", (q[0], k, v), {}),
        (cl.InvalidValueError, "one shape", (q, k, v[:, :, 1:]), {}),
        (cl.InvalidValueError, "must agree", (q[..., :32], k, v), {}),
        (cl.InvalidValueError, "multiple of 8", operands(8, 8, 100), {}),
        (cl.InvalidValueError, "from 8 to 256", operands(8, 8, 264), {}),
        (cl.InvalidValueError, "from 8 to 256", operands(8, 8, 0), {}),
        (cl.TypeCheckingError, "tuple of two", (q, k, v), {"window": 4}),
        (cl.InvalidValueError, "from 0 up, not -1", (q, k, v), {"window": (-1, 0)}),
        (cl.InvalidValueError, "from 0 up", (q, k, v), {"window": (1, 0.5)}),
        (cl.TypeCheckingError, "must be a function", (q, k, v), {"score_mod": 3}),
        (cl.TypeCheckingError, "for a 'score_mod'", (q, k, v), {"score_args": (q,)}),
        (cl.InvalidValueError, "must divide", (q, k[:, :2], v[:, :2]), {}),
        (cl.InvalidValueError, "finite", (q, k, v), {"scale": float("nan")}),
        (cl.InvalidValueError, "overlap 'k'", (q, k, v), {"out": k}),
        (cl.UnsupportedFeatureError, "capability 8.0", (q, k, v), {"stream": cl.Simulator("sm_75")}),
    ]:
        with pytest.raises(error, match=message):
            attention(*arguments, **options)


@pytest.mark.gpu
@pytest.mark.parametrize("dim", [64, 128])
@pytest.mark.parametrize("causal", [False, True])
def test_more_tiles_than_multiprocessors_against_torch(dim, causal):
    torch = pytest.importorskip("torch")
    for queries, keys in (1100, 1300), (4500, 4500):
        q, k, v = (
            torch.randn(3, length, heads, dim, dtype=torch.bfloat16, device="cuda").transpose(1, 2)
            for length, heads in ((queries, 14), (keys, 2), (keys, 2))
        )
        q *= 4
        exact = (x.float().repeat_interleave(14 // x.shape[1], 1) for x in (q, k, v))
        expected = torch.nn.functional.scaled_dot_product_attention(*exact, is_causal=causal)
        torch.testing.assert_close(attention(q, k, v, causal).float(), expected, atol=2**-6, rtol=2**-7)
