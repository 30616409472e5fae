"""The row functions on torch's tensors: their values and gradients, and how they fit into torch."""

import ml_dtypes
import numpy as np
import pytest
import torch
from torch.nn import functional

import cudalang as cl
from cudalang import kernels
from cudalang.kernels import cross_entropy, layer_norm, operators, rms_norm, rope, softmax, swiglu
from cudalang.kernels.rows.host import norm_gradients
from support import ON_GPU

DEVICE = "cuda" if ON_GPU else "cpu"
BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def normal(*shape, dtype=F32, grad=True):
    return torch.randn(shape, device=DEVICE).to(dtype).requires_grad_(grad)


def classes(width, *shape):
    return torch.randint(width, shape, device=DEVICE)


def torch_cross_entropy(logits, targets, **options):
    losses = functional.cross_entropy(
        logits.reshape(-1, logits.shape[-1]), targets.flatten().long(), **options
    )
    return losses.view(targets.shape) if losses.ndim else losses


def torch_swiglu(gate, up=None):
    gate, up = gate.chunk(2, -1) if up is None else (gate, up)
    return functional.silu(gate) * up


TORCHS = {
    softmax: lambda x, dim=-1: x.softmax(dim),
    rms_norm: lambda x, weight=None: functional.rms_norm(x, x.shape[-1:], weight, 1e-6),
    layer_norm: lambda x, weight=None, bias=None: functional.layer_norm(x, x.shape[-1:], weight, bias),
    cross_entropy: torch_cross_entropy,
    swiglu: torch_swiglu,
    rope: lambda x, cos, sin: x * cos + torch.cat((-x.chunk(2, -1)[1], x.chunk(2, -1)[0]), -1) * sin,
}


def operands_of(function, rows, width, dtype=F32):
    others = {
        softmax: lambda: (),
        rms_norm: lambda: (normal(width, dtype=dtype),),
        layer_norm: lambda: (normal(width, dtype=dtype), normal(width, dtype=dtype)),
        cross_entropy: lambda: (classes(width, rows),),
        swiglu: lambda: (normal(rows, width, dtype=dtype),),
        rope: lambda: normal(2, width, dtype=dtype, grad=False).unbind(),
    }
    return normal(rows, width, dtype=dtype), *others[function]()


def results(function, operands, grad=None, **options):
    result = function(*operands, **options)
    grad = torch.randn_like(result) if grad is None else grad.to(result.dtype)
    learned = [each for each in operands if each is not None and each.requires_grad]
    return grad, (result, *torch.autograd.grad(result, learned, grad))


def assert_rounded(actual, exact, roundings=1):
    """Each element is float32's, which may be off in its last few bits, rounded so many times."""
    limits, size = torch.finfo(actual.dtype), exact.nan_to_num().abs().max().item() if exact.numel() else 0
    spread = 2e-6 + (roundings - 1) * limits.eps
    absolute = size * spread + limits.tiny * limits.eps
    torch.testing.assert_close(actual.double(), exact, rtol=limits.eps / 2, atol=absolute, equal_nan=True)


def check(function, *operands, grad=None, through=None, **options):
    grad, actual = results(through or function, operands, grad, **options)
    exact = [
        each.detach().double().requires_grad_(each.requires_grad)
        if each is not None and each.is_floating_point()
        else each
        for each in operands
    ]
    assert actual[0].dtype == (F32 if function is cross_entropy else operands[0].dtype)
    for at, pair in enumerate(zip(actual, results(TORCHS[function], exact, grad, **options)[1], strict=True)):
        # Softmax's gradient starts from its rounded result, as in torch.
        assert_rounded(*pair, roundings=2 if function is softmax and at else 1)
    return actual


each_function = pytest.mark.parametrize("function", TORCHS)


@pytest.mark.parametrize("function", [softmax, rms_norm, layer_norm, cross_entropy, swiglu])
@pytest.mark.parametrize(("rows", "width", "dtype"), [(9, 6, F32), (3, 2051, BF16)])
def test_values_and_gradients(function, rows, width, dtype):
    check(function, *operands_of(function, rows, width, dtype))


@pytest.mark.parametrize(
    ("function", "width", "dtype"),
    [
        (softmax, 20_001, F32),
        (rms_norm, 16_384, BF16),
        pytest.param(layer_norm, 16_383, F32, marks=pytest.mark.gpu),
        (layer_norm, 16_400, F32),
        (cross_entropy, 50_257, BF16),
        (cross_entropy, 20_004, F32),
    ],
)
def test_wide_rows(function, width, dtype):
    check(function, *operands_of(function, 2, width, dtype))


@pytest.mark.gpu
@each_function
@pytest.mark.parametrize(
    ("width", "dtype"), [(128, BF16), (1002, BF16), (4096, BF16), (9000, F32), (50_258, F16)]
)
def test_many_rows(function, width, dtype):
    check(function, *operands_of(function, 30_000_000 // width, width, dtype))


@pytest.mark.gpu
@each_function
def test_beyond_two_billion_elements(function):
    x = torch.randn((1 << 19) + 2, 4096, dtype=BF16, device=DEVICE, requires_grad=True)
    per_row = {cross_entropy: [classes(4096, len(x))], swiglu: [x.detach()]}.get(function, [])
    shared = [] if per_row else operands_of(function, 1, 4096, BF16)[1:]
    options = {"reduction": "none"} if function is cross_entropy else {}
    grad, whole = results(function, (x, *per_row, *shared), **options)
    _, last = results(function, (x[-2:], *(each[-2:] for each in per_row), *shared), grad[-2:], **options)
    assert torch.equal(whole[0][-2:], last[0]) and torch.equal(whole[1][-2:], last[1])


@pytest.mark.parametrize(
    ("arch", "rows", "width", "dtype"),
    [
        ("sm_90a", 700, 24, F16),
        ("sm_90a", 100, 1024, F16),
        ("sm_90a", 85, 1027, F32),
        ("sm_86", 7, 7000, F32),
        ("sm_75", 70, 131, F16),
    ],
)
def test_blocks_that_take_many_rows(arch, rows, width, dtype):
    x, weight, bias = (
        each.detach().cpu().double().requires_grad_() for each in operands_of(layer_norm, rows, width, dtype)
    )
    grad = torch.randn(rows, width).to(dtype)
    gpu, rounded = (
        cl.Simulator(arch, multiprocessor_count=2),
        [each.detach().to(dtype) for each in (x, weight, bias)],
    )
    actual = norm_gradients(grad, *rounded, 1e-5, True, True, stream=gpu)
    for pair in zip(actual, results(TORCHS[layer_norm], (x, weight, bias), grad)[1][1:], strict=True):
        assert_rounded(*pair)


def test_more_partial_sums_than_one_round_of_loads():
    check(rms_norm, normal(6, 150).T, normal(6))


@each_function
def test_operands_and_gradients_with_any_strides(function):
    _, *others = operands_of(function, 5, 24)
    others = [each.expand(3, 5, *each.shape[1:]) if len(each) == 5 else each for each in others]
    options = {"reduction": "none"} if function is cross_entropy else {}
    shape = (3, 5) if options else (3, 5, 24)
    grad = normal(24 if function is softmax else 1).expand(shape)  # a constant one gives softmax nothing
    check(function, normal(24, 5, 3).permute(2, 1, 0), *others, grad=grad, **options)
    check(function, normal(3, 7, 32)[:, 1:6, :24], *others, **options)


def test_weights_that_are_missing_frozen_or_of_another_type():
    x = normal(5, 16, dtype=BF16)
    check(rms_norm, x)
    check(layer_norm, x, normal(16, grad=False), normal(16, dtype=F16))
    check(layer_norm, x.detach(), None, normal(32)[::2])


def test_layer_norm_far_from_zero():
    check(layer_norm, normal(9, 6) + 1e5, normal(6), normal(6))


def test_softmax_along_another_axis():
    check(softmax, normal(3, 5, 4), dim=1)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_reductions_and_ignored_rows(reduction):
    logits, targets = 10 * normal(2, 3, 37), classes(37, 2, 3).int()
    targets[0] = torch.tensor([0, 36, 7])
    logits = logits.masked_fill(torch.arange(37, device=DEVICE) == 1, -torch.inf)
    _, by_logits = check(
        cross_entropy, logits, targets.where(targets != 1, 2), ignore_index=7, reduction=reduction
    )
    assert not by_logits[0, 2].any()


def test_all_rows_ignored():
    loss, by_logits = check(cross_entropy, normal(2, 6), classes(6, 2).fill_(-100))
    assert loss.isnan() and not by_logits.any()


@pytest.mark.parametrize("target", [-1, 6, 1 << 32])
def test_a_target_out_of_range(target):
    with pytest.raises(cl.CudaLangError, match="'targets' has an element that is out of range"):
        cross_entropy(np.zeros((2, 6), np.float32), np.array([0, target]), stream=cl.Simulator())


def test_the_gradient_replaces_logits_that_nothing_else_can_read():
    x, targets = normal(4, 6), classes(6, 4)
    (expected,) = torch.autograd.grad(functional.cross_entropy(2 * x, targets), x)

    def is_replaced(keep, **options):
        logits, addresses = 2 * x, []
        logits.register_hook(lambda grad: addresses.append(grad.data_ptr()))
        loss, kept, address = cross_entropy(logits, targets), keep(logits), logits.data_ptr()
        del logits
        torch.testing.assert_close(torch.autograd.grad(loss, x, **options)[0], expected)
        assert kept is None or torch.equal(kept, keep(2 * x))
        return addresses == [address]

    assert is_replaced(lambda logits: None)
    assert not is_replaced(lambda logits: None, retain_graph=True)
    assert not any(map(is_replaced, [lambda logits: logits, lambda logits: logits[1], torch.detach]))
    storages = []
    assert not is_replaced(lambda logits: storages.append(logits.untyped_storage()))
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda each: saved.append(each) or each, lambda each: each):
        assert not is_replaced(lambda logits: None)


def test_swiglu_of_one_projection_and_of_large_gates():
    both = normal(5, 64, dtype=BF16)
    check(swiglu, both)
    check(swiglu, *both.chunk(2, -1))
    check(swiglu, normal(5, 6))
    check(swiglu, 100 * normal(9, 6), normal(9, 6))


@pytest.mark.parametrize(
    ("dim", "dtype", "table"), [(64, BF16, (5, 64)), (6, F32, (2, 1, 5, 6)), (16, F32, (1,))]
)
def test_rope_of_transposed_heads(dim, dtype, table):
    x = normal(2, 5, 3, dim, dtype=dtype).transpose(1, 2)
    _, by_x = check(rope, x, normal(*table, grad=False), normal(*table, dtype=dtype, grad=False))
    assert by_x.stride() == x.stride()


@each_function
def test_derivatives_that_do_not_exist_are_errors(function):
    x, *others = operands_of(function, 2, 6)
    with pytest.raises(cl.UnsupportedFeatureError, match="no second derivative"):
        (by_x,) = torch.autograd.grad(function(x, *others).square().sum(), x, create_graph=True)
        by_x.sum().backward()


def test_rope_has_no_gradient_for_its_tables():
    with pytest.raises(cl.UnsupportedFeatureError, match="no gradient for 'cos'"):
        rope(normal(2, 6), normal(6), normal(6)).sum().backward()


@each_function
def test_no_rows(function):
    check(function, *operands_of(function, 0, 6))


@pytest.mark.parametrize("function", [softmax, layer_norm, swiglu, rope])
def test_no_columns(function):
    operands = operands_of(function, 3, 0)
    assert [each.shape for each in results(function, operands)[1][:2]] == [(3, 0)] * 2


def test_numpy_arrays_in_place():
    x, other = np.random.default_rng(0).standard_normal((2, 3, 38)).astype(ml_dtypes.bfloat16)
    for function, others in ((swiglu, (other,)), (rope, (other, other[0]))):
        expected, same = function(x, *others), x.copy()
        assert function(same, *others, out=same) is same and (same == expected).all() and (same != x).any()
    losses, targets = np.zeros(6, np.float32), np.arange(3)
    cross_entropy(x, targets, reduction="none", out=losses[::2])
    assert not losses[1::2].any() and np.isclose(losses.sum(), cross_entropy(x, targets, reduction="sum"))


def model(x, weight, cos, targets):
    x = layer_norm(rms_norm(x, weight), weight, weight)
    x = rope(x.unflatten(-1, (2, -1)).transpose(0, 1), cos, cos).transpose(0, 1).flatten(1)
    return cross_entropy(swiglu(softmax(x), swiglu(torch.cat((x, x), -1))), targets)


def model_operands(rows, dtype=F32):
    return normal(rows, 16, dtype=dtype), normal(16), normal(rows, 8, grad=False), classes(16, rows)


def test_one_compiled_graph_for_all_lengths():
    compiled = torch.compile(
        model, backend="inductor" if ON_GPU else "aot_eager", fullgraph=True, dynamic=True
    )
    for rows, stance in ((5, "default"), (7, "fail_on_recompile")):
        grad, expected = results(model, operands := model_operands(rows))
        with torch.compiler.set_stance(stance):
            torch.testing.assert_close(results(compiled, operands, grad)[1], expected)


def test_a_symbolic_number_and_vmap():
    compiled = torch.compile(
        lambda x, eps: rms_norm(x, None, eps), backend="aot_eager", fullgraph=True, dynamic=True
    )
    x = normal(3, 8, grad=False)
    for eps in (1e-5, 0.5):
        torch.testing.assert_close(compiled(x, eps), functional.rms_norm(x, (8,), None, eps))
    torch.testing.assert_close(torch.vmap(softmax)(x), x.softmax(-1))


def test_autocast_changes_nothing():
    grad, expected = results(model, operands := model_operands(5))
    with torch.autocast(DEVICE, BF16):
        torch.testing.assert_close(results(model, operands, grad)[1], expected, rtol=0, atol=0)


@pytest.mark.gpu
def test_a_cuda_graph():
    operands, stream = model_operands(300), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        grad = results(model, operands)[0]
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
        captured = [each.detach() for each in results(model, operands, grad)[1]]
    operands[0].detach().normal_()
    graph.replay()
    torch.testing.assert_close(captured, list(results(model, operands, grad)[1]), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("name", "rest"),
    [
        ("softmax", (-1,)),
        ("rms_norm", (1e-6,)),
        ("layer_norm", (1e-5,)),
        ("cross_entropy", (-100, "mean")),
        ("swiglu", ()),
        ("rope", (False,)),
    ],
)
def test_opcheck(name, rest):
    assert name in operators.__all__
    operands = operands_of(getattr(kernels, name), 9, 6)
    torch.library.opcheck(getattr(torch.ops.cudalang, name).default, (*operands, *rest))


X, TARGETS = np.zeros((4, 8), np.float32), np.zeros(4, np.int64)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: cross_entropy(X, TARGETS[1:]), r"'targets' must have shape \(4,\)"),
        (lambda: cross_entropy(X, X[:, 0]), "'targets' must hold int64 or int32"),
        (lambda: cross_entropy(X, TARGETS, reduction="max"), "'reduction' must be one of .*, not 'max'"),
        (lambda: cross_entropy(X, TARGETS, ignore_index=0.5), "'ignore_index' must be an int"),
        (lambda: cross_entropy(X, TARGETS, reduction="none", out=X[:, 0]), "may overlap 'logits'"),
        (lambda: swiglu(X, X[1:]), "'up' must have shape"),
        (lambda: swiglu(X, X.astype(np.float16)), "'up' must hold float32"),
        (lambda: swiglu(X[:, 1:]), "rows of 'gate' must have an even length"),
        (lambda: swiglu(X[1:], X[:-1], out=X[1:]), "may overlap 'up'"),
        (lambda: rope(X[:, 1:], X, X), "'x' must have an even length"),
        (lambda: rope(X, X, X[:, :4]), r"'sin' has shape \(4, 4\), which does not broadcast"),
        (lambda: rope(X, X[None], X), "'cos' has shape"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((cl.InvalidValueError, cl.TypeCheckingError), match=message):
        call()
