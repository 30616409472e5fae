"""Calls with `out=`, `stream=` or an epilogue have no gradient, and autograd never takes that for zero."""

import gc
import subprocess
import sys
import weakref
from dataclasses import dataclass

import pytest
import torch
from torch.autograd import forward_ad

import cudalang as cl
from cudalang import kernels
from support import ON_GPU
from support.manual import child_environment

pytestmark = pytest.mark.needs("sm_80")


def ones(*shape, grad=False):
    return torch.ones(shape, dtype=torch.float16, device="cuda" if ON_GPU else "cpu", requires_grad=grad)


def no_gradient(name=""):
    return pytest.raises(cl.UnsupportedFeatureError, match=f"{name} has no gradient")


@dataclass(frozen=True)
class Extras:
    bias: torch.Tensor
    copy: torch.Tensor


def add_and_copy(value, row, column, extras):
    extras.copy[row, column] = value
    return value + extras.bias[row, column]


def with_extras(a, bias):
    extras = Extras(bias, ones(8, 64))
    return kernels.matmul(a, ones(64, 64), epilogue=add_and_copy, epilogue_args=(extras,)), extras.copy


def into_a_view(x):
    whole = ones(2, 8, 64)
    kernels.softmax(x, out=whole[1])
    return whole


def over_a_view(x):
    whole = 2 * x
    kernels.softmax(ones(64), out=whole[0])
    return whole


USES = {
    "softmax on a stream": lambda x: kernels.softmax(x, stream=cl.default_stream()),
    "softmax in place": lambda x: kernels.softmax(y := 2 * x, out=y),
    "softmax into a view": into_a_view,
    "softmax over a view": over_a_view,
    "layer_norm": lambda x: kernels.layer_norm(x, out=ones(8, 64)),
    "swiglu": lambda x: kernels.swiglu(x, x, out=ones(8, 64)),
    "rope": lambda x: kernels.rope(x, ones(64), ones(64), out=ones(8, 64)),
    "rms_norm by a weight": lambda x: kernels.rms_norm(ones(8, 64), weight=x[0], out=ones(8, 64)),
    "matmul": lambda x: kernels.matmul(x, ones(64, 64), out=ones(8, 64)),
    "matmul with a bias": lambda x: with_extras(ones(8, 64), x)[0],
    "matmul with a second result": lambda x: with_extras(x, ones(8, 64))[1],
}


@pytest.mark.parametrize("name", USES)
def test_inference_works_and_backward_fails(name):
    x = ones(8, 64, grad=True)
    result = USES[name](x)
    with torch.no_grad():
        assert torch.equal(result, untracked := USES[name](x)) and not untracked.requires_grad
    with no_gradient(name.split()[0]):
        (x + result).sum().backward()


def test_other_gradients_are_unaffected():
    x, scale = ones(8, 64, grad=True), ones(1, grad=True)
    (by_scale,) = torch.autograd.grad((scale * kernels.softmax(x, out=ones(8, 64))).sum(), scale)
    (x + kernels.softmax(x.detach())).sum().backward()
    assert by_scale == 8 and (x.grad == 1).all()


def test_results_that_autograd_cannot_track():
    x = ones(8, 64, grad=True)
    for out in (x, ones(2, 8, 64).unbind()[0]):
        with pytest.raises(cl.InvalidValueError, match="torch.no_grad"):
            kernels.softmax(x, out=out)
        with torch.no_grad():
            assert (kernels.softmax(x, out=out) == 1 / 64).all()


def test_forward_mode_and_function_transforms():
    x = ones(8, 64)
    refused = pytest.raises(cl.UnsupportedFeatureError, match="has no (gradient|forward-mode derivative)")
    with forward_ad.dual_level(), torch.no_grad(), refused:
        kernels.softmax(forward_ad.make_dual(x, x))
    with refused:
        torch.func.jvp(kernels.softmax, (x,), (x,))
    with pytest.raises(cl.UnsupportedFeatureError, match=r"torch\.func cannot differentiate"):
        torch.func.grad(lambda x: (x + kernels.softmax(x)).sum())(x)


def test_a_reused_result_lets_go_of_earlier_inputs():
    out, x = ones(8, 64), ones(8, 64, grad=True)
    kernels.softmax(x, out=out)
    earlier, x = weakref.ref(x), ones(8, 64, grad=True)
    kernels.softmax(x, out=out)
    gc.collect()
    assert earlier() is None
    with no_gradient():
        out.sum().backward()


def test_under_torch_compile():
    layer = torch.compile(
        lambda x, weight: x + kernels.rms_norm(2 * x, weight, out=ones(8, 64)), backend="aot_eager"
    )
    result = layer(ones(8, 64), ones(64, grad=True))
    assert (result == 2).all()
    with no_gradient("rms_norm"):
        result.sum().backward()


def test_the_library_does_not_import_torch():
    script = "import sys, cudalang.kernels; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script], env=child_environment()).returncode == 0
