"""Launches under torch's tracers and in forward mode."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.flop_counter import FlopCounterMode

import cudalang as cl
from cudalang import kernels
from support import ON_GPU
from support.fake_gpu import Array

DEVICE = "cuda" if ON_GPU else "cpu"
pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit", "ignore::torch.jit.TracerWarning")
TRACERS = {
    "torch.jit.trace": lambda function, x: torch.jit.trace(function, x, check_trace=False),
    "make_fx": lambda function, x: make_fx(function)(x),
    "(?#before dispatch)make_fx": lambda function, x: make_fx(function, pre_dispatch=True)(x),
}


def copy_first(x, out):
    out[0] = x[0]


copy = cl.kernel(copy_first)
tuned_copy = cl.autotune({"thread_count": [1, 2]}, block_count=1, progress=False)(copy)


@pytest.mark.parametrize("tracer", TRACERS)
@pytest.mark.parametrize(
    ("name", "function"),
    [
        ("cl.launch", lambda x: cl.launch(None, 1, 1, copy, (x, x))),
        ("cl.launch", lambda x: tuned_copy.launch(None, (x, x))),
        ("^softmax", lambda x: kernels.softmax(x, out=x)),
    ],
)
def test_a_tracer_refuses_a_launch(tracer, name, function):
    function(x := torch.ones(4, device=DEVICE))
    with pytest.raises(cl.UnsupportedFeatureError, match=f"(?s){name} cannot be .*{tracer}.*cl.torch_op"):
        TRACERS[tracer](function, x)


@pytest.mark.parametrize("tracer", TRACERS)
def test_a_tracer_records_an_operator_that_launches(tracer):
    @cl.torch_op(lambda x, out: kernels.softmax(x, out=out))
    def softmax(x: torch.Tensor) -> torch.Tensor:
        return torch.empty_like(x)

    x = torch.arange(4.0, device=DEVICE)
    traced = TRACERS[tracer](lambda x: softmax(x), torch.ones_like(x))
    torch.testing.assert_close(traced(x), x.softmax(0))


@pytest.mark.parametrize("tracer", TRACERS)
def test_both_launchers_refuse_only_the_thread_that_is_traced(both, torch, tracer):
    kernel, x, other, made_by = cl.kernel(copy_first), torch.zeros(4), Array((4,)), []
    assert both.learns(kernel, x, x) and both.learns(kernel, other, other)

    def traced(y):
        with ThreadPoolExecutor(1) as pool:
            made_by.append(pool.submit(both, kernel, x, x).result())
        made_by.extend([both(kernel, x, x), both(kernel, other, other)])
        return y + 1

    with ThreadPoolExecutor(1) as pool:
        pool.submit(TRACERS[tracer], traced, x).result()
    assert made_by == ["C", "refused", "refused"]


def test_other_modes_leave_the_launch_to_c(both, torch):
    kernel, x = cl.kernel(copy_first), torch.zeros(4)
    assert both.learns(kernel, x, x)
    with FlopCounterMode(display=False):
        assert both(kernel, x, x) == "C"


@pytest.mark.parametrize("view", [lambda x: x, lambda x: x * 3, lambda x: x[4:], lambda x: x.split(4)[1]])
def test_both_launchers_refuse_to_write_a_dual_tensor(both, torch, view):
    kernel, x = cl.kernel(copy_first), torch.zeros(8)
    assert both.learns(kernel, x, x)
    with forward_ad.dual_level():
        dual = view(forward_ad.make_dual(torch.ones(8), torch.ones(8)))
        assert both(kernel, x, dual) == "refused" and "writes a dual tensor" in both.outcome[0]
        assert both(kernel, dual, x[4:]) == "C"
    assert both(kernel, x, dual) == "C"
