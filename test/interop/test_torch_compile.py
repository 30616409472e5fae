"""In a compiled function, our host code runs as plain Python between two graphs."""

import logging
import subprocess
import sys

import pytest
import torch

import cudalang as cl
from cudalang import kernels
from cudalang.runtime import native
from support import ON_GPU
from support.manual import child_environment

DEVICE = "cuda" if ON_GPU else "cpu"
pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@cl.kernel
def apply(x, out, function: cl.Constant):
    i = cl.block_index(0) * cl.thread_count(0) + cl.thread_index(0)
    if i < len(x):
        out[i] = function(x[i])


tuned = cl.autotune({"thread_count": [4, 8]}, block_count=2, progress=False)(apply)


def twice(value):
    return 2 * value


def by_launch(x):
    cl.launch(None, cl.cdiv(len(x), 4), 4, apply, (x, out := torch.empty_like(x), lambda value: 2 * value))
    return out


def by_a_tuned_kernel(x):
    tuned.launch(None, (x, out := torch.empty_like(x), twice))
    return out


def after_questions(x):
    stream, out = cl.default_stream(), torch.empty_like(x)
    blocks = min(
        cl.device_properties().multiprocessor_count, cl.occupancy(apply, (x, out, twice), 8).blocks, 2
    )
    cl.launch(stream, blocks, 8 if cl.get_compute_capability() >= (7, 0) else 0, apply, (x, out, twice))
    stream.synchronize()
    return out


def in_a_loop(x):
    for _ in range(2):
        cl.launch(None, 1, 8, apply, (x, x, abs))
    return 2 * x


@pytest.fixture(autouse=True)
def quiet_dynamo(caplog):
    torch.compiler.reset()
    (logger := logging.getLogger("torch._dynamo")).addHandler(caplog.handler)
    yield
    logger.removeHandler(caplog.handler)
    logged = [each for each in caplog.get_records("call") if each.name.startswith(logger.name)]
    assert not [each for each in logged if each.levelno >= logging.WARNING]


@pytest.mark.parametrize("double", [by_launch, by_a_tuned_kernel, after_questions, in_a_loop])
def test_a_function_that_launches(double):
    graphs = []

    def backend(graph, _):
        graphs.append(graph.code)
        return graph.forward

    compiled = torch.compile(lambda x: double(x.exp()).sin(), backend=backend)
    for length in (8, 8, 5):
        x = torch.randn(length, device=DEVICE)
        torch.testing.assert_close(compiled(x), (2 * x.exp()).sin())
    assert "exp" in graphs[0] and "sin" in graphs[-1]


def test_the_library():
    def layer(x, weight):
        return kernels.softmax(kernels.rms_norm(x + 1, weight)) * 2

    x, weight = torch.randn(2, 8, device=DEVICE), torch.randn(8, device=DEVICE)
    torch.testing.assert_close(torch.compile(layer, backend="aot_eager")(x, weight), layer(x, weight))
    torch.testing.assert_close(torch.compile(kernels.softmax, backend="eager")(x), x.softmax(-1))


def test_one_whole_graph_needs_an_operator():
    with pytest.raises(Exception, match="cl.torch_op"):
        torch.compile(by_a_tuned_kernel, backend="eager", fullgraph=True)(torch.ones(4, device=DEVICE))


def test_torch_is_imported_later_and_the_first_use_is_compiled(tmp_path):
    (script := tmp_path / "script.py").write_text(f"""
import sys, cudalang as cl

@cl.kernel
def double(x):
    x[cl.thread_index(0)] *= 2

assert cl.launch and "torch" not in sys.modules
import torch

@torch.compile(backend="eager")
def step(x):
    for _ in range(2):
        cl.launch(None, 1, len(x), double, (x,))
    return cl.kernels.softmax(x).sum() + x

print(*step(torch.ones(2, device="{DEVICE}")).tolist())
""")
    done = subprocess.run([sys.executable, script], env=child_environment(), capture_output=True, text=True)
    assert done.stdout == "5.0 5.0\n" and "Warning" not in done.stderr, done.stderr[-3000:]


@pytest.mark.skipif(not native.is_built(), reason="needs the native launcher")
def test_c_can_read_tensors_if_the_first_launch_is_in_a_compiled_graph():
    from cudalang.runtime.native import torch_accessors

    found = []

    @torch.library.custom_op("cudalang_test::find_accessors", mutates_args=())
    def find(x: torch.Tensor) -> torch.Tensor:
        found.append(torch_accessors.find.__wrapped__(torch, "cpu"))
        return x + 1

    find.register_fake(torch.empty_like)
    torch.compile(lambda x: find(x), backend="aot_eager")(torch.ones(2))
    assert found == [torch_accessors.find(torch, "cpu")] != [None]
