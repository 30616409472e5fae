import numpy as np
import pytest

import cudalang as cl
from cudalang.backend.libnvvm import ptx_version
from support import compile_for, refused, run, zeros

pytestmark = pytest.mark.needs("sm_80")
HAS_LAYOUTS = ptx_version(cl.TargetInfo(9, 0)) >= 93


def new_mbarrier(participants):
    mbar = cl.shared_array(1, cl.mbarrier, alignment=8).pointer(0)
    if cl.thread_index(0) == 0:
        cl.mbarrier_initialize(mbar, participants)
    cl.syncthreads()
    return mbar


@pytest.mark.parametrize("arch", [None, "sm_80"])
def test_phases_order_shared_memory(arch):
    @cl.kernel(arch=arch)
    def kernel(out, count):
        t, slots, mbar = cl.thread_index(0), cl.shared_array(64, cl.int32), new_mbarrier(64 * count)
        for step in range(3):
            slots[t] = step * 100 + t
            cl.mbarrier_wait(mbar, cl.mbarrier_arrive(mbar, count))
            out[step, t] = slots[63 - t]
            cl.mbarrier_arrive(mbar, count)
            cl.mbarrier_wait_parity(mbar, 1)

    for count in (1, 3):
        out = zeros((3, 64))
        run(kernel, out, count, threads=64)
        np.testing.assert_array_equal(out, np.arange(3)[:, None] * 100 + np.arange(64)[::-1])


def test_pending_counts_and_dropping():
    def kernel(out):
        mbar = new_mbarrier(10)
        first = cl.mbarrier_arrive_nocomplete(mbar, 3)
        second = cl.mbarrier_arrive_drop_nocomplete(mbar, 6)
        out[0], out[1] = cl.mbarrier_pending_count(first), cl.mbarrier_pending_count(second)
        out[2] = cl.mbarrier_test_wait(mbar, first)
        cl.mbarrier_arrive(mbar, drop=True)
        out[3], out[4] = cl.mbarrier_test_wait(mbar, first), cl.mbarrier_test_wait_parity(mbar, 1)
        out[5] = cl.mbarrier_pending_count(cl.mbarrier_arrive_nocomplete(mbar, 1))
        cl.mbarrier_invalidate(mbar)

    out = zeros(6)
    run(kernel, out)
    assert out.tolist() == [10, 7, 0, 1, 0, 3]


@pytest.mark.needs("sm_90")
def test_a_phase_waits_for_its_bytes():
    def kernel(out):
        mbar = new_mbarrier(1)
        cl.mbarrier_expect_transaction(mbar, 16)
        state = cl.mbarrier_arrive_expect_transaction(mbar, 32, scope="CLUSTER")
        cl.mbarrier_complete_transaction(mbar, 40)
        out[0] = cl.mbarrier_try_wait(mbar, state, time_hint=100)
        cl.mbarrier_complete_transaction(mbar, 8)
        out[1] = cl.mbarrier_try_wait_parity(mbar, 0, memory_order="RELAXED")

    out = zeros(2)
    run(kernel, out)
    assert out.tolist() == [0, 1]


@pytest.mark.needs("sm_90")
def test_layouts_depend_on_the_toolchain():
    def kernel(out):
        mbar = cl.shared_array(1, cl.mbarrier).pointer()
        cl.mbarrier_initialize(mbar, 1, layout=cl.MbarrierLayout.V1)
        out[0], out[1] = cl.mbarrier_has_layout(mbar, "V0"), cl.mbarrier_has_layout(mbar, "V1")

    out = zeros(2)
    if HAS_LAYOUTS:
        run(kernel, out)
        assert out.tolist() == [0, 1]
    else:
        with refused(cl.UnsupportedFeatureError, "PTX 9.3", at="mbarrier_initialize"):
            run(kernel, out)


def test_gates_follow_arch_and_types_come_first():
    def has_layout():
        cl.mbarrier_has_layout(new_mbarrier(1), "V0")

    def pending_count(state):
        cl.mbarrier_pending_count(state)

    with refused(cl.UnsupportedFeatureError, r"mbarrier_has_layout needs .* 9\.0 .* sm_80"):
        cl.compile_simt(has_layout, arch="compute_80", gpu_name="sm_100a")
    with refused(cl.UnsupportedFeatureError, r"mbarrier_pending_count needs .* 8\.0 .* sm_75"):
        compile_for("sm_75", pending_count, np.uint64(0))
    for wrong in (np.int32(0), np.float64(0)):
        with refused(cl.TypeCheckingError, "a 64-bit scalar integral value"):
            compile_for("sm_75", pending_count, wrong)


@pytest.mark.parametrize("size", [4, 8, 16])
def test_cp_async_groups_and_zero_fill(size):
    def kernel(x, out):
        t, tile = cl.thread_index(0), cl.shared_array((2, 4, size), cl.uint8, alignment=16)
        cl.copy_async_global_to_shared(
            tile.pointer((0, t)), x.pointer(t * size), size, cache_global=size == 16
        )
        cl.copy_async_commit_group()
        cl.copy_async_global_to_shared(tile.pointer((1, t)), x.pointer(t * size), size, source_bytes=t)
        cl.copy_async_commit_group()
        for half, unfinished in ((0, 1), (1, 0)):
            cl.copy_async_wait_group(unfinished)
            out.pointer((half, t)).store(tile.pointer((half, t)).load(count=size))

    x, out = np.arange(1, 4 * size + 1, dtype=np.uint8), np.full((2, 4, size), 99, np.uint8)
    run(kernel, x, out, threads=4)
    np.testing.assert_array_equal(out, [x.reshape(4, size), np.tril(x.reshape(4, size), -1)])


def test_cp_async_can_ignore_its_source_wherever_that_points():
    def kernel(x, out):
        t, tile = cl.thread_index(0), cl.shared_array(4, cl.int32)
        cl.copy_async_global_to_shared(
            tile.pointer(t), x.pointer() + t % 2 * 2**28 + t, 4, ignore_source=t % 2 == 1
        )
        cl.copy_async_commit_group()
        cl.copy_async_wait_group(0)
        out[t] = tile[t]

    def with_both(x):
        cl.copy_async_global_to_shared(
            cl.shared_array(1, cl.int32).pointer(), x.pointer(), 4, source_bytes=2, ignore_source=True
        )

    run(kernel, np.arange(1, 5, dtype=np.int32), out := np.full(4, 99, np.int32), threads=4)
    assert out.tolist() == [1, 0, 3, 0]
    with pytest.raises(cl.InvalidValueError, match="not both"):
        run(with_both, out)


def test_cp_async_keeps_a_phase_open():
    def kernel(x, out):
        t, tile, mbar = cl.thread_index(0), cl.shared_array(32, cl.int32), new_mbarrier(32)
        cl.copy_async_global_to_shared(tile.pointer(t), x.pointer(t), 4)
        cl.copy_async_mbarrier_arrive(mbar)
        cl.mbarrier_wait(mbar, cl.mbarrier_arrive(mbar))
        out[t] = tile[31 - t]

    x, out = np.arange(32, dtype=np.int32), zeros(32)
    run(kernel, x, out, threads=32)
    np.testing.assert_array_equal(out, x[::-1])
