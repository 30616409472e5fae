"""What the compiler proves about accumulators and groups: each mistake, beside its correct twin."""

import dataclasses
import linecache

import pytest

import cudalang as cl
from support import compile_for, refused, zeros

pytestmark = pytest.mark.filterwarnings("error:ptxas")
F16 = cl.float16


def tile():
    return cl.WgmmaSharedMemoryDescriptor(1024, 128, 256).encode()


def fresh():
    return cl.wgmma_accumulator(cl.Vector.fill(0.0, 4))


def issue(acc):
    return cl.wgmma(cl.wgmma_fence(acc), tile(), tile(), F16)


def group(acc):
    acc = issue(acc)
    cl.wgmma_commit_group()
    return acc


def never_committed(out, n, wrong: cl.Constant):
    acc = issue(fresh())
    if not wrong or n > 0:
        cl.wgmma_commit_group()
    out[0] = cl.wgmma_wait_group(0, acc)[0]  # here


def newest_group(out, n, wrong: cl.Constant):
    older, newer = group(fresh()), group(fresh())
    first, second = (newer, older) if wrong else (older, newer)
    out[0] = cl.wgmma_wait_group(1, first)[0]  # here
    out[1] = cl.wgmma_wait_group(0, second)[0]


def loop_may_be_empty(out, n, wrong: cl.Constant):
    acc, other = group(fresh()), fresh()
    for _ in range(n if wrong else 3):
        other = group(other)
    out[0] = cl.wgmma_wait_group(1, acc)[0]  # here
    out[1] = cl.wgmma_wait_group(0, other)[0]


@dataclasses.dataclass(frozen=True)
class Sum:
    acc: cl.WgmmaAccumulator


def left_early(out, n, wrong: cl.Constant):
    state = Sum(fresh())
    while True:
        state = Sum(issue(state.acc))
        if not wrong:
            cl.wgmma_commit_group()
        if out[n] > 0:
            break
        if wrong:
            cl.wgmma_commit_group()
        cl.wgmma_wait_group(1)
        n += 1
    out[0] = cl.wgmma_wait_group(0, state.acc)[0]  # here


def stale(out, n, wrong: cl.Constant):
    acc = cl.wgmma_fence(fresh())
    newer = cl.wgmma(acc, tile(), tile(), F16)
    cl.wgmma_commit_group()
    out[0] = cl.wgmma_wait_group(0, acc if wrong else newer)[0]  # here


def unfenced(out, n, wrong: cl.Constant):
    acc = cl.wgmma(fresh() if wrong else cl.wgmma_fence(fresh()), tile(), tile(), F16)  # here
    cl.wgmma_commit_group()
    out[0] = cl.wgmma_wait_group(0, acc)[0]


def unfenced_a(out, n, wrong: cl.Constant):
    a = cl.Vector.fill(F16(n), 8)
    acc, fenced = cl.wgmma_fence(fresh(), a)
    acc = cl.wgmma(acc, a if wrong else fenced, tile(), F16)  # here
    cl.wgmma_commit_group()
    out[0] = cl.wgmma_wait_group(0, acc)[0]


def a_overwritten(out, n, wrong: cl.Constant):
    acc = fresh()
    for k in range(n):
        for half in cl.static_iter(range(1 if wrong else 2)):
            a = out.pointer(8 * k + 4 * half).load(count=4).reinterpret_as_vector(F16, 8)
            acc, a = cl.wgmma_fence(acc, a)  # here
            acc = cl.wgmma(acc, a, tile(), F16)
            cl.wgmma_commit_group()
            cl.wgmma_wait_group(1)
    out[0] = cl.wgmma_wait_group(0, acc)[0]


def undefined(out, n, wrong: cl.Constant):
    acc = cl.wgmma_accumulator(8)
    for k in range(n):
        acc = cl.wgmma(cl.wgmma_fence(acc), tile(), tile(), F16, accumulate=wrong or k > 0)  # here
        cl.wgmma_commit_group()
    out[0] = cl.wgmma_wait_group(0, acc)[0]


def read_in_flight(out, n, wrong: cl.Constant):
    acc = group(fresh())
    out[0] = (acc if wrong else cl.wgmma_wait_group(0, acc))[0]  # here


MISTAKES = {
    never_committed: "may not be committed",
    newest_group: r"wgmma_wait_group\(1\) does not cover",
    loop_may_be_empty: "does not cover",
    left_early: "may not be committed",
    stale: "already passed on",
    unfenced: "its accumulator from wgmma_fence",
    unfenced_a: "its operand A from wgmma_fence",
    a_overwritten: "may still be reading this operand A",
    undefined: "contents are undefined",
    read_in_flight: "cannot be read",
}


@pytest.mark.parametrize("kernel", MISTAKES)
def test_mistake_and_twin(kernel):
    assert "wgmma.mma_async" in compile_for("sm_90a", kernel, zeros(8, cl.float32), 1, False).ptx
    with refused(cl.TypeCheckingError, MISTAKES[kernel], at="# here"):
        compile_for("sm_90a", kernel, zeros(8, cl.float32), 1, True)


def test_loops_stay_rolled_unless_the_user_chooses():
    def kernel(out, unroll: cl.Constant):
        acc = fresh()
        for _ in cl.range(4, unroll=unroll or None):
            acc = group(acc)
        out[0] = cl.wgmma_wait_group(0, acc)[0]

    results = (compile_for("sm_90a", kernel, zeros(1, cl.float32), unroll) for unroll in (0, 4))
    assert [result.ptx.count("wgmma.mma_async.sync") for result in results] == [1, 4]


def test_a_release_that_ptxas_cannot_follow_is_explained():
    def kernel(out, n):
        first = group(fresh())
        for k in range(n):
            second = group(cl.wgmma_accumulator(out.pointer(k).load(count=4)))
            out.pointer(k).store(cl.wgmma_wait_group(1, first))
            first = group(cl.wgmma_accumulator(out.pointer(n - k).load(count=4)))
            out.pointer(n - k).store(cl.wgmma_wait_group(1, second))
        out.pointer().store(cl.wgmma_wait_group(0, first))

    with pytest.warns(cl.errors.CudaLangWarning) as caught:
        compile_for("sm_90a", kernel, zeros(8, cl.float32), 1)
    ours, *from_ptxas = caught
    assert "earlier iteration" in str(ours.message)
    assert "(1, first)" in linecache.getline(ours.filename, ours.lineno)
    assert any("serialized" in str(warning.message) for warning in from_ptxas)


def product(a=None, dtype=F16, acc=None, **options):
    return cl.wgmma(fresh() if acc is None else acc, tile() if a is None else a, tile(), dtype, **options)


TYPE, VALUE = cl.TypeCheckingError, cl.InvalidValueError
BAD_ARGUMENTS = {
    "multiple of 8 from 8 to 256": (VALUE, lambda: cl.wgmma_accumulator(12)),
    "for 'initial'": (TYPE, lambda: cl.wgmma_accumulator(cl.Vector.fill(0.0, 4, cl.bfloat16))),
    "a WgmmaAccumulator": (TYPE, lambda: product(acc=cl.Vector.fill(0.0, 4))),
    "64-bit descriptor": (TYPE, lambda: product(cl.WgmmaSharedMemoryDescriptor(0, 0, 0))),
    r"Vector\[float16, 8\]": (TYPE, lambda: product(cl.Vector.fill(0.0, 16, F16))),
    "expects int32 for 'accumulator'": (TYPE, lambda: product(dtype=cl.int8)),
    "for 'b_dtype'": (TYPE, lambda: product(b_dtype=cl.bfloat16)),
    "only 16-bit": (VALUE, lambda: product(dtype=cl.tfloat32, transpose_b=True)),
    "multiple of 16": (VALUE, lambda: product(dtype=cl.int8, acc=cl.wgmma_accumulator(40, cl.int32))),
    "from cl.wgmma_accumulator": (TYPE, lambda: cl.wgmma_fence(cl.Vector.fill(0.0, 4))),
    "pending must be": (VALUE, lambda: cl.wgmma_wait_group(-1)),
    "multiple of 16 bytes": (VALUE, lambda: cl.WgmmaSharedMemoryDescriptor(0, 8, 0).encode()),
    "swizzle_mode": (
        VALUE,
        lambda: cl.WgmmaSharedMemoryDescriptor(0, 0, 0, 0, "SWIZZLE_128B_ATOM_32B").encode(),
    ),
}


@pytest.mark.parametrize("message", BAD_ARGUMENTS)
def test_bad_arguments_are_refused(message):
    error, mistake = BAD_ARGUMENTS[message]

    def kernel():
        mistake()

    with refused(error, message, at="cl."):
        compile_for("sm_90a", kernel)


@pytest.mark.parametrize("arch", ["sm_90", "sm_100a"])
def test_only_hopper_has_wgmma(arch):
    def kernel():
        cl.wgmma_commit_group()

    with refused(cl.UnsupportedFeatureError, "wgmma_commit_group needs sm_90a", at="commit"):
        compile_for(arch, kernel)


def test_serialisation_by_ptxas_becomes_a_warning():
    def kernel(out):
        acc = group(fresh())
        print(out[0])
        out.pointer().store(cl.wgmma_wait_group(0, acc))

    with pytest.warns(cl.errors.CudaLangWarning, match="serialized"):
        compile_for("sm_90a", kernel, zeros(4, cl.float32))
