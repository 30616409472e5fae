import numpy as np
import pytest
import torch

import cudalang as cl
from cudalang import kernels
from cudalang.kernels.grouped.host import grouped_outer
from cudalang.kernels.grouped.kernels import outer_gemm
from cudalang.kernels.matmul.tile_plan import TilePlan
from support import array, run, zeros

pytestmark = pytest.mark.needs("sm_80")


def integers(*shape):
    return array(np.random.default_rng(shape).integers(-3, 4, shape), cl.bfloat16)


def groups_of(ends):
    return [slice(start, end) for start, end in zip([0, *ends], ends, strict=False)]


def check(a, b, ends, rows=None, **options):
    chosen = a.astype(np.float32)
    if rows is not None:
        chosen = np.vstack([chosen, np.zeros(a.shape[1])])[np.clip(rows, -1, len(a))]
    expected = np.zeros((len(chosen), b.shape[2]), np.float32)
    for group, matrix in zip(groups_of(ends), b, strict=True):
        expected[group] = chosen[group] @ matrix.astype(np.float32)
    out = kernels.grouped_matmul(a, b, np.array(ends, np.int32), rows=rows, **options)
    np.testing.assert_array_equal(out.astype(np.float32), expected.astype(out.dtype).astype(np.float32))


@pytest.mark.parametrize("arch", [None, "sm_86"])
def test_uneven_groups_keep_their_nans(arch):
    a, b = integers(150, 72), integers(5, 72, 40)
    a[3, 5] = a[145] = b[0] = b[3, 0, 0] = np.nan
    stream = arch and cl.Simulator(arch, multiprocessor_count=2)
    check(a, b, [0, 3, 140, 141, 141], out=array(np.ones((150, 40)), cl.bfloat16), stream=stream)


def test_wide_tiles_of_transposed_weights():
    one_multiprocessor = cl.Simulator("sm_90a", multiprocessor_count=1)
    check(integers(20, 72), integers(2, 250, 72).transpose(0, 2, 1), [7, 19], stream=one_multiprocessor)


def test_gathered_rows_and_views():
    rows, out = np.random.default_rng(0).integers(-2, 22, 140), zeros((140, 26), cl.float32)
    check(integers(37, 20).T, integers(2, 37, 13)[::-1], [5, 137], rows, out=out[:, ::2])
    assert not out[:, 1::2].any()


def test_more_groups_than_threads():
    check(integers(9, 8), integers(300, 8, 8), [0] * 100 + [2] * 156 + [5] * 43 + [8])


@pytest.mark.parametrize(
    ("m", "k", "n", "ends"), [(0, 8, 8, [0]), (4, 0, 8, [4]), (4, 8, 0, [4]), (4, 8, 8, [])]
)
def test_empty_operands(m, k, n, ends):
    check(integers(m, k), integers(len(ends), k, n), ends, out=array(np.ones((m, n)), cl.bfloat16))


@pytest.mark.parametrize("arch", [None, "sm_86"])
def test_groups_along_k_keep_their_nans(arch, monkeypatch):
    if arch:
        monkeypatch.setenv("CUDALANG_SIMULATE", arch)
    device = "cpu" if isinstance(cl.default_stream(), cl.Simulator) else "cuda"
    a, b, ends = integers(90, 24).astype(np.float16), integers(90, 40).astype(np.float16), [3, 3, 80, 85]
    a[2, 1] = b[2, 1] = a[80, 2] = b[85:] = np.nan
    out = grouped_outer(*(torch.tensor(each, device=device) for each in (a, b, np.array(ends, np.int32))))
    np.testing.assert_array_equal(out.cpu(), [a[group].T @ b[group] for group in groups_of(ends)])


A, B, ENDS = integers(8, 8), integers(2, 8, 8), np.array([3, 8], np.int32)


@pytest.mark.parametrize("ends", [[5, 4], [-1, 8], [3, 9]], ids=str)
def test_bad_ends(ends):
    with pytest.raises(cl.CudaLangError, match="'ends' must rise"):
        kernels.grouped_matmul(A, B, np.array(ends, np.int32), stream=cl.Simulator("sm_90a"))


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((A, B[0], ENDS), {}, "'b' must have 3 axes"),
        ((A, B[:, :4], ENDS), {}, "cannot be multiplied"),
        ((A, B, ENDS[:1]), {}, "2 groups, but 'ends' has 1"),
        ((A, B, ENDS.astype(np.int64)), {}, "'ends' must hold int32"),
        ((A, B, ENDS), {"rows": A[0]}, "'rows' must hold int32 or int64"),
        ((A, B, ENDS), {"out": B[0]}, "may overlap 'b'"),
    ],
)
def test_unsupported_input(arguments, options, message):
    with pytest.raises((cl.InvalidValueError, cl.TypeCheckingError), match=message):
        kernels.grouped_matmul(*arguments, **options)


@pytest.mark.needs("sm_90a")
def test_one_block_takes_every_group_along_k_from_neighbouring_arrays():
    """The kernel's views reach past the operands. That must not count as overlapping the result."""
    memory, ends = integers(184, 256), [70, 70, 75]
    a, b, out = memory[:80, :8], memory[80:160], memory[160:184].reshape(3, 8, 256)
    expected = np.array([a[group].T @ b[group] for group in groups_of(ends)])
    plan = TilePlan(128, 256, 3, specialized=True, staged=True)
    run(outer_gemm, a, b, np.array(ends, np.int32), out, plan, threads=None)
    np.testing.assert_array_equal(out, expected.astype(out.dtype))
