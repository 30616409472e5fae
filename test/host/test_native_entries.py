"""C makes the same launches as the plain function does, and after two calls it needs no Python."""

import random
import signal
import sys
import weakref
from typing import Annotated

import pytest

import cudalang as cl
from support import fake_gpu, refused
from support.fake_gpu import Array

X = Array((64, 48), cl.float32)


@cl.kernel
def ignore(*values):
    pass


@cl.kernel
def specialised(x, count: cl.Constant[int], weight: cl.float32, flag=True):
    x[0] = count * weight * flag


def test_numbers_and_arrays(compared):
    @cl.host_entry
    def entry(x, n, factor, *rest, stream=None):
        for at in range(1, n):
            cl.launch(stream, (at, 2), 32 * n, ignore, (x, n << 10 * at, factor / 3, at > 1, 7, (rest, 0.5)))

    assert compared(entry, X, 4, 1.0)
    assert compared(entry, X, 5, 2, 3, 4.5, stream=77)
    assert compared(entry, X, n=3, factor=1.0, stream=cl.default_stream()._replace(handle=78))
    assert len(compared.last[1]) == 2


def test_launches_keep_their_order_among_other_steps(compared):
    @cl.host_entry
    def entry(x, count, stream):
        for at in range(count):
            cl.launch(None, at + 1, 32, ignore, (x,) * 40)
            if at % 13 == 12:
                cl.launch(stream, 1, 32, ignore, (at,))
        if count % 2 == 0:
            raise ValueError("even")

    for count in (3, 8, 9, 40, 41):
        assert compared(entry, X, count, 77) == (count % 2 == 1)
        assert len(compared.last[1]) == count + count // 13


def test_nothing_is_launched_after_a_launch_that_the_driver_refuses(compared, monkeypatch):
    @cl.host_entry
    def entry(x, count):
        for at in range(count):
            cl.launch(None, at + 1, 32, ignore, (x,))
        return x

    class RefusesTheThird(type(compared.driver)):
        failure = property(lambda self: fake_gpu.NO_CONTEXT if len(self.launches) == 2 else fake_gpu.OK)

    assert compared(entry, X, 5, same=lambda outcome: outcome[1])
    compared.driver.__class__ = RefusesTheThird
    for count in (3, 5, 20):
        compared.driver.launches.clear()
        with refused(cl.LaunchError, "launching ignore", at="cl.launch("):
            entry(X, count)
        assert [launch.shapes[0] for launch in compared.driver.launches] == [1, 2]


def test_kernels_and_constants_chosen_at_run_time(compared):
    @cl.kernel
    def general(x, count, weight):
        x[0] = count * weight

    @cl.host_entry
    def entry(x, n):
        cl.launch(None, 1, 1, specialised if n % 3 else general, (x, n // 2, n))

    row = Array((8,), cl.float32)
    for n in (3, 6, 1, 2, 4, 5, 9, 1, 3):
        compared(entry, row, n)
    assert all(compared(entry, row, n) for n in (1, 2, 3, 6, 4))


def test_random_layouts_get_the_code_that_python_chooses(compared):
    entry, rng = cl.host_entry(lambda x: cl.launch(None, 1, 1, ignore, (x,))), random.Random(0)
    for _ in range(60):
        shape = rng.choice([1, 5, 2**16]), rng.choice([0, 3, 2**16])
        strides = rng.choice([1, 4, 7, 2**16, -4]), rng.choice([1, 2, 4])
        assert compared(entry, Array(shape, cl.float32, strides, rng.choice([4096, 4100]) + 2**40))


def test_tensor_maps(compared):
    @cl.kernel
    def prefetch(tiles):
        cl.prefetch_tensor_map(tiles)

    @cl.host_entry
    def entry(x, height):
        cl.launch(
            None, 1, 1, prefetch, (cl.tensor_map_tiled(x, (16, height), order="F", swizzle="SWIZZLE_64B"),)
        )

    assert compared(entry, X, 8) and compared(entry, X, 16)
    assert compared(entry, Array((100, 20), cl.float32), 8)
    assert not compared(entry, Array((100, 21), cl.float32), 8) and not compared.last[1]


def test_options_and_occupancy(compared):
    @cl.host_entry
    def entry(x, cluster, stream):
        blocks = cl.occupancy(ignore, (x,), 64, stream=stream).blocks
        cl.launch(stream, blocks, 64, ignore, (x,), cooperative=True)
        cl.launch(
            stream, 4, 64, ignore, (x,), block_in_cluster_count=cluster, programmatic_dependent_launch=True
        )

    for stream, blocks in ((5, 20), (fake_gpu.GREEN_STREAM, 4), (5, 20)):
        assert compared(entry, X, 2, stream) and compared.last[1][0].shapes[0] == blocks
    assert compared(entry, X, 4, 5)
    assert not compared(entry, X, 3, 5) and len(compared.last[1]) == 1


def test_refusals_come_from_python(compared):
    @cl.host_entry
    def entry(x, blocks, small: cl.int8 = 0):
        if blocks == 13:
            raise ValueError(f"not {blocks}")
        cl.launch(None, blocks, 1, ignore, (x,))

    assert compared(entry, X, 1)
    for blocks in (13, 0, 2**31):
        assert not compared(entry, X, blocks) and not compared.last[1]
    with pytest.raises(cl.InvalidValueError, match="does not fit"):
        entry(X, 1, 300)
    for arguments, keywords in [
        ((X,), {}),
        ((X, 1, 1, 1), {}),
        ((X, 1), {"blocks": 1}),
        ((X, 1), {"other": 1}),
    ]:
        with pytest.raises(TypeError, match="entry"):
            entry(*arguments, **keywords)


@cl.kernel
def copy(x, out):
    out[0] = x[0]


def test_torchs_arrays_are_allocated_and_returned(compared, torch):
    @cl.host_entry
    def entry(x, n, stream=None):
        outs = cl.empty_like(x, (n, 4), cl.float16, stream=stream), cl.empty_like(x, stream=stream)
        for out in outs:
            cl.launch(stream, 1, 1, copy, (x[1], out[1]))
        return (*outs, x)

    def layouts(outcome):
        return [(each.shape, each.stride(), each.dtype, each._version) for each in outcome[0]], len(
            outcome[1]
        )

    x = torch.ones(3, 5)
    assert compared(entry, x, 2, same=layouts) and compared(entry, x.T, 7, 0, same=layouts)
    (half, *_), (launched, _) = compared.last
    assert half[1].data_ptr().to_bytes(8, "little") in launched.parameters
    references, gone = sys.getrefcount(x), weakref.ref(entry(x, 2)[0])
    assert gone() is None and sys.getrefcount(x) == references
    with pytest.raises(cl.InvalidValueError, match=r"cannot have the shape \(-1, 4\)"):
        entry(x, -1)


def test_a_view_is_not_taken_for_its_array(compared, torch):
    entry, x = cl.host_entry(lambda x: x[:, 0]), torch.ones(3, 5)
    compared(entry, x, same=lambda outcome: (outcome[0].shape, outcome[0].stride(), outcome[0].data_ptr()))


def test_a_loop_reuses_its_places(compared, torch, monkeypatch):
    @cl.host_entry
    def entry(x, count):
        for _ in range(count):
            following = cl.empty_like(x)
            cl.launch(None, 1, 1, copy, (x, following))
            x = following
        return x

    alive, allocate = [], torch._C._dynamo.guards._empty_strided_cpu

    def watched(*arguments):
        alive.append(weakref.ref(array := allocate(*arguments)))
        most[0] = max(most[0], sum(each() is not None for each in alive))
        return array

    most = [0]
    monkeypatch.setattr(torch._C._dynamo.guards, "_empty_strided_cpu", watched)
    assert compared(entry, torch.ones(4), 50, same=lambda outcome: len(outcome[1]))
    assert len(alive) == 100 and most[0] < 6
    sources, targets = zip(*(each.parameters[::3] for each in compared.last[1]), strict=True)
    assert sources[1:] == targets[:-1]
    assert all(source != target for source, target in zip(sources, targets, strict=True))


def test_a_gradient_is_refused_and_not_lost(compared, torch):
    @cl.host_entry
    def entry(x):
        cl.launch(None, 1, 1, copy, (x, out := cl.empty_like(x)))
        return out

    x = torch.ones(4, requires_grad=True)
    with torch.no_grad():
        assert compared(entry, x, same=lambda outcome: outcome[0].requires_grad)
    with pytest.raises(cl.UnsupportedFeatureError, match="entry has no gradient"):
        (entry(x) + x).sum().backward()


def test_an_endless_loop_can_be_interrupted(compared):
    @cl.host_entry
    def count(n):
        while n != 0:
            n += 2

    assert compared(count, -4)
    earlier = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        signal.setitimer(signal.ITIMER_REAL, 0.05)
        with pytest.raises(KeyboardInterrupt):
            count(1)
    finally:
        signal.signal(signal.SIGALRM, earlier)


def test_static_axes_choose_the_program_and_the_kernel(compared):
    static = Annotated[cl.Array, cl.ArrayAnnotation(static_shape_dims=(-1,), static_stride_dims=(0,))]

    @cl.kernel
    def widths(x: static):
        x[0, 0] = cl.static_eval(x.shape[1] + x.strides[0])

    entry = cl.host_entry(lambda x: cl.launch(None, 1, 1, widths, (x,)))

    @cl.host_entry
    def unrolled(x: static):
        return sum(cl.static_eval(range(x.shape[1]))) * x.strides[0] + x.shape[0]

    for shape, strides in [((2, 4), (4, 1)), ((3, 8), (8, 1)), ((5, 4), (4, 1)), ((2, 4), (8, 1))] * 2:
        assert compared(entry, x := Array(shape, cl.float32, strides))
        assert unrolled(x) == sum(range(shape[1])) * strides[0] + shape[0]


def test_the_library_runs_no_python(compared, torch, monkeypatch):
    monkeypatch.setitem(fake_gpu.ATTRIBUTES, "COMPUTE_CAPABILITY_MAJOR", 9)
    a, q = torch.ones(128, 128).bfloat16(), torch.ones(1, 2, 128, 64).bfloat16()
    for name, *arguments in [("softmax", a), ("rms_norm", a, a[0]), ("matmul", a, a), ("attention", q, q, q)]:
        entry = cl.host_entry(getattr(cl.kernels, name).__wrapped__)
        for _ in range(3):
            before, launches = compared.python_steps, len(compared.driver.launches)
            result = entry(*arguments)
        assert compared.python_steps == before and len(compared.driver.launches) == launches + 1, name
        assert result.shape == arguments[0].shape
        called = []
        sys.setprofile(lambda frame, event, _, called=called: called.append(frame.f_code.co_filename))
        try:
            entry(*arguments)
        finally:
            sys.setprofile(None)
        assert not [file for file in called if file.startswith(cl.__path__[0])], name
