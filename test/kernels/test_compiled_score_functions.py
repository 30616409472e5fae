"""Under torch.compile, a graph must run the score function of its call, not the one that was traced."""

import functools
import gc
import weakref

import pytest
import torch
from torch._dynamo.testing import CompileCounter

import cudalang as cl
from cudalang import kernels
from support import ON_GPU

pytestmark = pytest.mark.needs("sm_80")
Q = torch.randn(1, 1, 4, 8, generator=torch.Generator().manual_seed(0)).to("cuda" if ON_GPU else "cpu").half()


def attend(q, score_mod):
    return kernels.attention(q, q, q, score_mod=score_mod)


def scaled_by(factor):
    def scaled(score, *places):
        return score * factor

    return scaled


class Layer(torch.nn.Module):
    def __init__(self, factor):
        super().__init__()
        self.factor, self.closure = factor, scaled_by(factor)
        self.with_default = lambda score, batch, head, query, key, factor=factor: score * factor

    def method(self, score, *places):
        return score * self.factor


def with_a_local_number(layer):
    factor = layer.factor
    return lambda score, *places: score * factor


def with_a_local_closure(layer):
    closure = layer.closure
    return lambda score, *places: closure(score)


def times(score, *places, factor):
    return score * factor


def with_a_keyword_default(layer):
    return lambda score, *places, factor=layer.factor: score * factor


WAYS = {
    "partial": lambda layer: functools.partial(times, factor=layer.factor),
    "keyword default": with_a_keyword_default,
    "closure": lambda layer: layer.closure,
    "default": lambda layer: layer.with_default,
    "method": lambda layer: layer.method,
    "lambda on the module": lambda layer: lambda score, *places: score * layer.factor,
    "lambda on a number": with_a_local_number,
    "lambda on a closure": with_a_local_closure,
}


@pytest.fixture(autouse=True)
def fresh_graphs():
    torch._dynamo.reset()


@pytest.mark.parametrize("way", WAYS)
def test_each_module_gets_its_own_function(way):
    compiled = torch.compile(lambda q, layer: attend(q, WAYS[way](layer)), fullgraph=True, backend="eager")
    for factor in 2.0, -1.0:
        expected = kernels.attention(Q, Q, Q, scale=factor * 8**-0.5)
        torch.testing.assert_close(compiled(Q, Layer(factor)), expected, atol=2e-3, rtol=2e-3)


def test_functions_that_are_alike_share_a_graph():
    compiled = torch.compile(attend, fullgraph=True, backend=(counter := CompileCounter()))
    assert torch.equal(compiled(Q, scaled_by(2.0)), compiled(Q, scaled_by(2.0)))
    assert counter.frame_count == 1


@pytest.mark.parametrize("backend", [None, "aot_eager"])
def test_a_value_that_changes_before_the_backward_pass_is_refused(backend):
    run, layer = torch.compile(attend, backend=backend, fullgraph=True) if backend else attend, Layer(2.0)
    first = run(Q.clone().requires_grad_(), layer.method)
    layer.factor = -1.0
    run(Q.clone().requires_grad_(), layer.method)
    with pytest.raises(cl.InvalidValueError, match="'factor', which has changed since the forward pass"):
        first.sum().backward()


FACTOR = 1.0


def by_a_global(score, *places):
    return score * FACTOR


def assigning_a_global(q, layer):
    global FACTOR
    FACTOR = 3.0
    return attend(q, by_a_global)


def assigning_an_attribute(q, layer):
    layer.factor = 3.0
    return attend(q, layer.method)


@pytest.mark.parametrize("function", [assigning_a_global, assigning_an_attribute])
def test_a_value_that_the_graph_has_yet_to_assign_is_refused(function):
    with pytest.raises(Exception, match="which the compiled code has assigned"):
        torch.compile(function, backend="eager", fullgraph=True)(Q, Layer(2.0))


def test_a_graph_does_not_keep_a_module_alive():
    compiled, layer = torch.compile(lambda q, layer: attend(q, layer.method), backend="eager"), Layer(2.0)
    assert torch.equal(compiled(Q, layer), attend(Q, scaled_by(2.0)))
    owner = weakref.ref(layer)
    del layer
    gc.collect()
    assert owner() is None
