"""A launch follows each change to what the kernel read, and no other change compiles it again."""

import sys
import textwrap
import threading
import types

import pytest

import cudalang as cl
from cudalang.compilation import stages
from cudalang.compilation.definition import definition_of
from cudalang.compilation.result import Timings
from cudalang.frontend.reads import static_reads
from cudalang.frontend.reads.dependencies import first_change
from cudalang.frontend.reads.weak_reads import without_owners
from support import refused, run, zeros
from support.source_text import module_from

PRELUDE = """\
import array, collections, contextlib, contextvars, copy, dataclasses, enum, functools, heapq, itertools
import logging, math, operator, os, random, re, types, typing, weakref
import numpy as np

class Plain:
    shared = 1
    def __init__(self, **attributes):
        self.n, self.step = 1, 0
        vars(self).update(attributes)
    def get(self):
        return self.n
    @property
    def twice(self):
        return 2 * self.n
    @functools.cached_property
    def kept(self):
        return self.n
    @classmethod
    def of_class(cls):
        return cls.shared

@dataclasses.dataclass(order=True)
class Config:
    n: int = 1
    step: int = 0
    def get(self):
        return sum(self.n for _ in range(2))

class Slots:
    __slots__ = ("n",)
    def __init__(self):
        self.n = 1

Pair = collections.namedtuple("Pair", "first second")
N, plain, config = 1, Plain(), Config()

def read_n():
    return N

def n_of(anything):
    return anything.n
"""


def program(setup, expression):
    kernel = f"@cl.kernel\ndef kernel(out, variant: cl.Constant = 0):\n    out[0] = {expression}\n"
    return module_from(f"{PRELUDE}{textwrap.dedent(setup)}\n{kernel}")


def result_of(kernel, *args):
    out = zeros(1, cl.float64)
    run(kernel, out, *args)
    return out[0]


def in_python(kernel):
    kernel.__wrapped__(out := zeros(1, cl.float64))
    return out[0]


def reads_of(kernel, *args):
    """What the front end records, which is all that a launch looks at. It spares these tests the back end."""
    signature = cl.KernelSignature.from_kernel_args(kernel, (zeros(1, cl.float64), *args))
    definition = definition_of(kernel)
    options = definition.options.updated({"arch": "sm_80"})
    lowered = stages.build_hir(definition, signature, options, options.targets(), Timings())
    return without_owners(lowered.reads, args)


def static(body, parameters=""):
    return f"@cl.static_def\ndef f({parameters}):\n" + textwrap.indent(body, "    ")


# What is set up, what the kernel computes, and a change.
IN_THE_KERNEL = [
    ("x = collections.OrderedDict(a={'b': 1})", "x['a']['b']", "x['a']['b'] = 2"),
    ("x = collections.OrderedDict(a=1, b=2)", "tuple(x.values())[0]", "x.move_to_end('a')"),
    ("x = collections.defaultdict(list, a=[1])", "x['a'][0]", "x['a'][0] = 2"),
    ("x = collections.defaultdict(read_n)", "x[3] + x[4]", "x[4] = 5"),
    ("x = collections.UserDict(a=[1])", "x['a'][0]", "x['a'][0] = 2"),
    ("y = {'a': [1]}; x = types.MappingProxyType(y)", "x['a'][0]", "y['a'][0] = 2"),
    ("y = {'a': 1}; x = y.values()", "sum(x)", "y['a'] = 2"),
    ("x = Plain(table={'a': 1})", "[n for _, n in x.table.items()][0]", "x.table['a'] = 2"),
    ("y = {'a': 1}; x = y.get", "x('a')", "y['a'] = 2"),
    ("x = Pair(0, [Pair({'a': 1}, 0)])", "x[1][0].first['a']", "x[1][0][0]['a'] = 2"),
    ("x = collections.deque([[1]])", "x[0][0]", "x[0][0] = 2"),
    ("x = {'a': {1}}", "2 in x['a']", "x['a'].add(2)"),
    ("x = Pair(np.ones(3), 0)", "x[0][1]", "x[0][1] = 2"),
    ("x = np.array([None, [1]], object)", "x[1][0]", "x[1][0] = 2"),
    ("x = [array.array('i', [1]), bytearray(1)]", "x[0][0] + x[1][0]", "x[0][0] = 2"),
    ("x = [1]; x.append(x)", "x[1][1][0]", "x[0] = 2"),
    ("x = {'a': Slots()}", "x['a'].n", "x['a'].n = 2"),
    ("class D(dict): n = 1\nx = D()", "x.n", "x.n = 2"),
    ("class P(Pair): pass\nx = P(0, 0); x.n = 1", "x.n", "x.n = 2"),
    ("class E(enum.Enum): A = [1]", "E.A.value[0]", "E.A.value[0] = 2"),
    ("class E(enum.Enum): A = 1\nE.A.n = 1", "E.A.n", "E.A.n = 2"),
    ("", "plain.kept", "plain.kept = 2"),
    ("", "plain.shared", "Plain.shared = 2"),
    ("class C(Plain):\n def get(self): return super().get()\nx = C()", "x.get()", "Plain.get = lambda _: 2"),
    ("x = functools.partial(lambda k: k, k=1)", "x()", "x.keywords['k'] = 2"),
    ("x = functools.partial(lambda k: k[0], y := [1])", "x()", "y[0] = 2"),
    ("x = Config()", "config == x", "config.n = 2"),
    ("x = Config()", "config != x", "x.step = 2"),
    ("x = Config()", "config < x", "x.n = 2"),
    ("x = Config()", "(1, config) == (1, x)", "x.n = 2"),
    ("x = Config()", "{1: config} == {1: x}", "x.n = 2"),
    ("x = [Config()]", "config in x", "config.n = 2"),
    ("x = [Config()]", "config in x", "x[0].n = 2"),
    ("x = [Config(2), Config()]", "x.index(config)", "config.n = 2"),
    ("x = Config(2)", "max(config, x) is x", "config.n = 3"),
    ("x, y = types.SimpleNamespace(a=1), types.SimpleNamespace(a=1)", "x == y", "y.b = 2"),
    ("", "len(f'{config}')", "config.n = 100"),
    ("class I(Plain):\n def __index__(self): return self.n\nx = I()", "(5, 6, 7)[x]", "x.n = 2"),
    ("class F(Plain):\n def __float__(self): return 1.0 * N\nx = F()", "math.sqrt(x)", "N = 4"),
]
IN_A_STATIC_EXPRESSION = [
    ("", "read_n()", "N = 2"),
    ("", "plain.get()", "plain.n = 2"),
    ("", "plain.get()", "plain.get = lambda: 2"),
    ("", "plain.get()", "Plain.get = lambda self: 2"),
    ("", "plain.twice", "plain.n = 2"),
    ("", "plain.kept", "plain.kept = 2"),
    ("", "plain.of_class()", "Plain.shared = 2"),
    ("", "Plain().shared", "Plain.shared = 2"),
    ("", "config.get()", "config.n = 2"),
    ("", "n_of(plain)", "plain.n = 2"),
    ("", "n_of(anything=plain)", "plain.n = 2"),
    ("", "n_of(plain if N else config)", "plain.n = 2"),
    ("", "n_of(copy.deepcopy(plain))", "plain.n = 2"),
    ("", "(lambda: plain.n)()", "plain.n = 2"),
    ("", "sum(dataclasses.astuple(config))", "config.step = 2"),
    ("", "config == Config()", "config.step = 2"),
    ("", "sum(vars(plain).values())", "plain.other = 2"),
    ("", "getattr(plain, 'N'.lower())", "plain.n = 2"),
    ("", "getattr(plain, 'SHARED'.lower())", "Plain.shared = 2"),
    ("x = Slots()", "getattr(x, 'N'.lower())", "x.n = 2"),
    ("x = [plain]", "sum(getattr(each, 'other', 0) for each in x)", "plain.other = 2"),
    ("", "hasattr(plain, 'other')", "plain.other = 2"),
    ("x = operator.attrgetter('n')", "x(plain)", "plain.n = 2"),
    ("", "int('{0.n}'.format(plain))", "plain.n = 2"),
    ("x = functools.partial(n_of, plain)", "x()", "plain.n = 2"),
    ("x = functools.partial(read_n)", "x()", "N = 2"),
    ("x = {'a': [read_n]}", "x['a'][0]()", "N = 2"),
    ("x = {'a': plain.get}", "max(f() for f in x.values())", "plain.n = 2"),
    ("x = [Plain(), Plain(inner=Slots())]", "x[-N].inner.n", "x[1].inner.n = 2"),
    ("x = collections.ChainMap({}, {'a': [1]})", "x.get('a')[0]", "x['a'][0] = 2"),
    ("x = collections.ChainMap({}, {'a': 1})", "x['a']", "x['a'] = 2"),
    ("x = weakref.ref(plain)", "x().n", "plain.n = 2"),
    ("x = contextvars.ContextVar('x', default=1)", "x.get()", "x.set(2)"),
    ("x = Plain(table=np.ones(3))", "x.table.T.sum()", "x.table[1] = 2"),
    ("class C(Plain):\n def __call__(self, k): return self.n\nx = C()", "sum(map(x, 'a'))", "x.n = 2"),
    ("class C(Plain):\n def __getattr__(self, k): return N\nx = C()", "x.anything", "N = 2"),
    ("class C(Plain):\n def __init__(self): self.n = N", "C().get()", "N = 2"),
    ("class C(Plain):\n def get(self): return super().twice\nx = C()", "x.get()", "x.n = 2"),
    ("class D:\n def __get__(self, *_): return N\nclass C: d = D()\nx = C()", "x.d", "N = 2"),
    ("x = types.ModuleType('settings'); x.n = 1\ndef f(): return x.n", "f()", "x.n = 2"),
    ("def f(k=1): return k", "f()", "f.__defaults__ = (2,)"),
    ("def f(*, k=plain): return k.n", "f()", "plain.n = 2"),
    ("def f(): return f.n\nf.n = 1", "f()", "f.n = 2"),
    ("def make(k): return lambda: k\nf = make(1)", "f()", "f.__closure__[0].cell_contents = 2"),
    ("@dataclasses.dataclass\nclass C: n: int = dataclasses.field(default_factory=read_n)", "C().n", "N = 2"),
    ("class C(Plain):\n def __init__(self): super().__init__(n=N)", "sum(map(n_of, [C(), plain]))", "N = 2"),
    ("class C:\n __slots__ = ()\n def __getattr__(self, k): return {'n': N}[k]\nx = C()", "x.n", "N = 2"),
    ("import decimal; x = [decimal.Decimal(1)]", "int(sum(k.real + k.imag for k in x))", "x[0] += 1"),
    ("import threading; x = [threading.local()]; x[0].n = 1", "sum(k.n for k in x)", "x[0].n = 2"),
    (
        "x = {0: plain, 1: weakref.proxy(Plain()), 2: memoryview(b'')}; x[2].release()",
        "x[N - 1].n",
        "plain.n = 2",
    ),
    ("x = [weakref.proxy(plain)]", "x[N - 1].n", "plain.n = 2"),
    ("x = [1]; x.append(x)", "x[N][N][0]", "x[0] = 2"),
    ("f = functools.singledispatch(n_of)", "f(plain)", "plain.n = 2"),
    ("f = functools.cache(read_n)", "f()", "N = 2; f.cache_clear()"),
    ("f = functools.lru_cache(lambda: {'a': 1})", "f()['a']", "f()['a'] = 2"),
    ("f = functools.cache(lambda: [1]); f()[0] = 2", "f()[0]", "f.cache_clear()"),
]
ELSEWHERE_AT_COMPILE_TIME = [
    ("def g(): yield from range(plain.n)", "len(cl.static_iter(g()))", "plain.n = 2"),
    ("class C(Plain):\n def __iter__(self): yield self.n\nx = C()", "cl.static_iter(x)[0]", "x.n = 2"),
    (static("return N"), "f()", "N = 2"),
    (static("return read_n()"), "f()", "read_n = lambda: 2"),
    (static("return x.n", "x"), "f(plain)", "plain.n = 2"),
    (static("return x[0].n", "x"), "f(x=[plain])", "plain.n = 2"),
    (static("return rest[0]()", "*rest"), "f(read_n)", "N = 2"),
    (static("x = x.inner\nreturn x.n", "x") + "\nx = Plain(inner=plain)", "f(x)", "plain.n = 2"),
    (static("return globals()['N']"), "f()", "N = 2"),
    (static("return eval('plain.n')"), "f()", "plain.n = 2"),
    (static("match plain:\n case Plain(n=1): return 5\nreturn 6"), "f()", "plain.n = 2"),
    (static("try: return [plain][0].other\nexcept AttributeError: return 0"), "f()", "plain.other = 2"),
    (static("class C: n = N\nreturn C.n"), "f()", "N = 2"),
    (
        "@contextlib.contextmanager\ndef g(): yield N\n" + static("with g() as k: return k"),
        "f()",
        "N = 2",
    ),
    ("class C:\n @cl.static_def\n def __init__(self): self.n = N", "C().n", "N = 2"),
    # The code also changes state of its own.
    (
        static("x['calls'] += 1\nreturn x.get('N'.lower())") + "\nx = {'calls': 0, 'n': 1}",
        "f()",
        "x['n'] = 2",
    ),
    (static("return x.setdefault('a', Plain()).n") + "\nx = {}", "f()", "x['a'].n = 2"),
    (static("global x\nx = x or Plain()\nreturn x.n") + "\nx = None", "f()", "x.n = 2"),
]
CHANGES = [
    *IN_THE_KERNEL,
    *((setup, f"cl.static_eval({value})", change) for setup, value, change in IN_A_STATIC_EXPRESSION),
    *ELSEWHERE_AT_COMPILE_TIME,
]


@pytest.mark.parametrize(("setup", "expression", "change"), CHANGES)
def test_a_change_is_noticed(setup, expression, change):
    module = program(setup, expression)
    reads = reads_of(module["kernel"])
    assert first_change(reads) is None
    before = in_python(module["kernel"])
    reads = reads if first_change(reads) is None else reads_of(module["kernel"])  # it may have filled a cache
    exec(change, module)
    assert first_change(reads) is not None
    assert in_python(module["kernel"]) != before


def test_the_next_launch_gives_the_new_value():
    setup = static("return N") + "\nx = collections.OrderedDict(a={'b': 1})"
    module = program(
        setup, "f() + x['a']['b'] + len(cl.static_iter(range(plain.get()))) + (config == Config0)"
    )
    module["Config0"] = module["Config"]()
    results = [result_of(module["kernel"])]
    for change in ("N = 11", "x['a']['b'] = 101", "plain.n = 3", "config.step = 1"):
        exec(change, module)
        results.append(result_of(module["kernel"]))
    assert results == [4, 14, 114, 116, 115]


def test_what_the_function_for_a_shape_reads():
    settings = types.SimpleNamespace(warps=1)

    @cl.kernel(thread_count=lambda: 32 * settings.warps)
    def kernel(out):
        if cl.thread_index(0) == 0:
            out[0] = cl.thread_count(0)

    for settings.warps in (1, 2):
        run(kernel, out := zeros(1), threads=None)
        assert out[0] == 32 * settings.warps


def test_an_assertion_is_checked_again():
    module = program("", "cl.static_assert(plain.get() == 1) or 5")
    assert result_of(module["kernel"]) == 5
    module["plain"].n = 2
    with pytest.raises(cl.StaticAssertionError):
        result_of(module["kernel"])


@pytest.mark.parametrize(
    "body",
    [
        "import changing_settings\nreturn changing_settings.N",
        "from changing_settings import N\nreturn N",
        "import importlib\nreturn importlib.import_module('changing_settings').N",
    ],
)
def test_a_module_that_static_code_imports(body, tmp_path, monkeypatch):
    (tmp_path / "changing_settings.py").write_text("N = 1")
    monkeypatch.syspath_prepend(tmp_path)
    reads = reads_of(program(static(body), "f()")["kernel"])
    module = sys.modules["changing_settings"]
    assert first_change(reads) is None
    module.N = 2
    assert first_change(reads) == "N"
    del sys.modules["changing_settings"]


@pytest.mark.parametrize("get", ["os.environ.get", "os.getenv"])
def test_the_environment(get, monkeypatch):
    reads = reads_of(program("", f"cl.static_eval(int({get}('TILE_SIZE', 1)))")["kernel"])
    assert first_change(reads) is None
    monkeypatch.setenv("TILE_SIZE", "2")
    assert first_change(reads) is not None


def test_a_kernel_that_is_a_method_of_a_container():
    class Sizes(list):
        @cl.kernel
        def first(self, out):
            out[0] = self[0]

    sizes = Sizes([1])
    assert result_of(sizes.first) == 1
    sizes[0] = 2
    assert result_of(sizes.first) == 2


# What is set up, what the kernel computes, and a change to something that it does not read.
UNRELATED = [
    ("", "config.n + isinstance(config, Config)", "config.step += 1"),
    ("x = [config]", "x[0].n + sum(each.n for each in x)", "config.step += 1"),
    ("x = [config]", "cl.static_eval(x[0].n)", "config.step += 1"),
    ("", "cl.static_eval(config.get() + n_of(config))", "config.step += 1"),
    (static("return x.n if x is not None else 0", "x"), "f(config)", "config.step += 1"),
    ("x = [plain]", "cl.static_eval(sum(each.twice for each in x))", "plain.step += 1"),
    (static("return x['n'] + x.get('m', 0)") + "\nx = {'n': 1}", "f()", "x['step'] = 1"),
    (static("return x.shape[0] + len(x)") + "\nx = np.ones(3)", "f()", "x += 1"),
    (static("x.append(1)\nreturn 1") + "\nx = []", "f()", "x.append(2)"),
    ("f = functools.lru_cache(2)(lambda k: k * N)", "cl.static_eval(f(1))", "[f(k) for k in range(5)]"),
    ("x = logging.getLogger('kernels')", "cl.static_eval(x.info('n') or 1)", "x.info('step')"),
    ("", "cl.static_eval(len(re.sub('a', '', 'abc')))", "re.purge()"),
    ("x = np.random.default_rng()", "cl.static_eval(x.random() + random.random())", "x.random()"),
]


@pytest.mark.parametrize(("setup", "expression", "change"), UNRELATED)
def test_an_unrelated_change_is_ignored(setup, expression, change):
    module = program(setup, expression)
    reads = reads_of(module["kernel"])
    exec(change, module)
    assert first_change(reads) is None


@pytest.mark.parametrize(
    ("setup", "body"),
    [
        ("", "global N\nN += 1"),
        ("", "plain.step += 1"),
        ("", "Plain.shared += 1"),
        ("", "setattr(config, 'step', config.step + 1)"),
        ("x = []", "x.append(len(x))"),
        ("x = []", "heapq.heappush(x, k)"),
        ("x = np.zeros(2)", "x[k] += 1"),
        ("x = {}", "x.setdefault(k, [k])"),
        ("x = collections.Counter()", "x[k] += 1"),
        ("x = {'0': Plain(), '1': Plain()}", "x[str(k)].step += 1"),
        ("x = itertools.count()", "next(x)"),
        ("x = random.Random(0)", "x.gauss()"),
        ("x = functools.cache(lambda k: [k])", "x(k)"),
        ("def make(n):\n def g():\n  nonlocal n\n  n += 1\n return g\nx = make(0)", "x()"),
    ],
)
def test_state_that_static_code_changes_itself(setup, body):
    kernel = program(setup + "\n" + static(body + "\nreturn k", "k"), "f(variant)")["kernel"]
    compiled, history = {}, []
    for variant in (0, 1) * 3:
        if variant not in compiled or first_change(compiled[variant]) is not None:
            compiled[variant] = reads_of(kernel, variant)
            history.append(variant)
    assert history == [0, 1] or (history == [0, 1, 0] and "Plain()" in setup)


@pytest.mark.parametrize("change", ["N = 2", "x[0] = 2", "plain.n = 2"])
def test_a_change_by_another_thread_during_the_compilation(change):
    def wait():
        thread = threading.Thread(target=exec, args=(change, module))
        thread.start()
        thread.join()

    module = program("x = [1]\n" + static("return N + sum(x) + plain.n"), "f() + (wait() or 0)")
    module["wait"] = wait
    wait.__cudalang_builtin__ = True  # so that it is not taken for the kernel's own code
    assert first_change(reads_of(module["kernel"])) is not None


def test_huge_and_cyclic_objects():
    setup = """
    head = tail = Plain(data=[[k] for k in range(10_000)])
    for _ in range(5000):
        head = Plain(inner=head)
    tail.inner = head
    @cl.static_def
    def first(node):
        return node.inner.n + tail.data[7][0]
    @cl.static_def
    def total(node):
        return sum((node := node.inner).n for _ in range(5000))
    """
    assert len(reads_of(program(setup, "first(head)")["kernel"])) < 20
    module = program(setup, "total(head)")
    reads = reads_of(module["kernel"])
    assert len(reads) < 11_000
    module["tail"].n = 2
    assert first_change(reads) == "n"


def test_more_objects_than_can_be_checked(monkeypatch):
    monkeypatch.setattr(static_reads, "MAX_OBJECTS", 1000)
    with refused(cl.RecursionLimitError, "more than 1,000 objects", at="static_eval"):
        reads_of(program("x = [[k] for k in range(1000)]", "cl.static_eval(max(x)[0])")["kernel"])


def test_libraries_and_what_the_kernel_builds_add_little_to_a_launch():
    expression = "cl.static_eval(np.linspace(0, 1, 3).sum() + np.ones(2)[0] + random.random())"
    assert len(reads_of(program("", expression)["kernel"])) < 15
    plain = program(static("return len(x)", "x"), "f(1 * 'a')")["kernel"]
    built = program(static("return len(x)", "x"), "f([[out[0]], {'a': [2]}])")["kernel"]
    assert len(reads_of(built)) == len(reads_of(plain))


def test_a_torch_module():
    torch = pytest.importorskip("torch")

    class Layer(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.parts = torch.nn.ModuleList([torch.nn.Linear(2, 3)])
            self.register_buffer("scale", torch.ones(()))

        @cl.static_def
        def size(self):
            rows = sum(part.weight.shape[0] for part in self.parts)
            return rows * self.scale.item() + (self.parts[0].weight.device.type == "cuda")

    layer = Layer()
    kernel = program("", "layer.size()")["kernel"]
    kernel.__wrapped__.__globals__["layer"] = layer
    for change in (lambda: layer.scale.data.fill_(2), lambda: layer.parts.append(torch.nn.Linear(1, 1))):
        reads = reads_of(kernel)
        with torch.no_grad():
            layer.parts[0].weight += 1
        assert first_change(reads) is None
        change()
        assert first_change(reads) is not None


def test_a_debugger_and_a_profiler_are_left_alone():
    events = types.SimpleNamespace(traced=0, profiled=0)
    module = program(static("return N"), "f()")

    def trace(frame, event, argument):
        events.traced += frame.f_code is module["f"].__code__

    def profile(frame, event, argument):
        events.profiled += event == "call" and frame.f_code is module["f"].__code__

    hooks = sys.gettrace(), sys.getprofile()
    sys.settrace(trace), sys.setprofile(profile)
    try:
        reads = reads_of(module["kernel"])
    finally:
        sys.settrace(hooks[0]), sys.setprofile(hooks[1])
    module["N"] = 2
    assert (events.traced, events.profiled, first_change(reads)) == (1, 1, "N")
