"""Finding a kernel's source, and never running stale code."""

import dataclasses
import importlib
import linecache
import sys
import textwrap
import types

import numpy as np
import pytest

import cudalang as cl
from support import run, zeros

MODULE = """\
from __future__ import annotations
import cudalang as cl

def helper():
    return 5  # größe

@cl.kernel(
    opt_level=3,
)
def kernel(out, size: cl.Constant[int], scale: cl.float64):
    tile = cl.shared_array(size, cl.float64)
    if size > 1:
        tile[size - 1] = scale * helper()
    out[0] = tile[-1]
"""


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def write_and_import(data):
        (tmp_path / "saved_module.py").write_bytes(data)
        importlib.invalidate_caches()
        known = sys.modules.get("saved_module")
        return importlib.reload(known) if known else importlib.import_module("saved_module")

    yield write_and_import
    sys.modules.pop("saved_module", None)


def result_of(kernel, *args):
    out = zeros(1, cl.float64)
    run(kernel, out, *args)
    return out[0]


@pytest.mark.parametrize(
    "data",
    [
        MODULE.encode(),
        MODULE.replace("\n", "\r\n").encode(),
        MODULE.replace("    ", "\t").encode(),
        MODULE.encode("utf-8-sig"),
        ("# coding: latin-1\n" + MODULE).encode("latin-1"),
        MODULE.replace("\n\n", "\n\f\n").rstrip().encode(),
    ],
    ids=["plain", "crlf", "tabs", "bom", "latin-1", "form feeds"],
)
def test_files_as_people_save_them(load, data):
    assert result_of(load(data).kernel, 4, 0.1) == 0.5


def test_notebook_cell():
    name = "<ipython-input-3-abc>"
    linecache.cache[name] = (len(MODULE), None, MODULE.splitlines(keepends=True), name)
    namespace = {}
    exec(compile(MODULE, name, "exec"), namespace)
    assert result_of(namespace["kernel"], 2, 1.0) == 5


def test_no_source_says_what_to_do():
    namespace = {}
    exec("def kernel(out): out[0] = 1", namespace)
    with pytest.raises(cl.UnsupportedSyntaxError, match=r"\.py file or a notebook cell"):
        result_of(namespace["kernel"])


def test_methods():
    class Scaler:
        def __init__(self, factor):
            self.factor = factor

        @cl.kernel
        def scale(self, out, x):
            out[0] = self.factor * x

        @staticmethod
        @cl.kernel
        def fill(out):
            out[0] = 9

    two, three = Scaler(2), Scaler(3)
    assert [result_of(two.scale, 5), result_of(three.scale, 5), result_of(Scaler.fill)] == [10, 15, 9]
    two.factor = 4
    assert result_of(two.scale, 5) == 20


def test_lambdas_on_one_line():
    add, nested = (lambda x: x + 1), (lambda x: lambda y: x * y)
    times_five = nested(5)

    def kernel(out, x):
        out[0] = times_five(add(x))

    assert result_of(kernel, 2) == 15


def test_lambdas_on_one_line_that_return_constants():
    one, seven, twice = (lambda x: 1), (lambda x: 7), (lambda x: 2 * x)

    def kernel(out, x):
        out[0] = 100 * one(x) + 10 * seven(x) + twice(x)

    assert result_of(kernel, 2) == 174


def test_a_reloaded_helper_is_picked_up(load):
    module = load(MODULE.encode())

    @cl.kernel
    def kernel(out):
        out[0] = module.helper()

    assert result_of(kernel) == 5
    load(MODULE.replace("return 5", "return 6").encode())
    assert result_of(kernel) == 6


def test_an_edit_without_a_reload_never_changes_the_code(load, tmp_path):
    module = load(MODULE.encode())
    (tmp_path / "saved_module.py").write_text(MODULE.replace("return 5", "return 60"))
    with pytest.raises(cl.UnsupportedSyntaxError, match="has changed since helper"):
        result_of(module.kernel, 2, 1.0)


def test_a_kernel_keeps_the_source_that_it_was_defined_with(load, tmp_path):
    source = "import cudalang as cl\n@cl.kernel\ndef kernel(out):\n    out[0] = 1\n"
    module = load(source.encode())
    (tmp_path / "saved_module.py").write_text("# moved\n" + source.replace("= 1", "= 2"))
    assert result_of(module.kernel) == 1


def test_a_kernel_made_after_an_edit_is_not_built_from_it(load, tmp_path):
    source = "import cudalang as cl\ndef make():\n    @cl.kernel\n    def kernel(out):\n"
    source += "        out[0] = 1\n    return kernel\n"
    module = load(source.encode())
    (tmp_path / "saved_module.py").write_text(source.replace("= 1", "= 22"))
    with pytest.raises(cl.UnsupportedSyntaxError, match="has changed since kernel"):
        result_of(module.make())


def test_a_list_inside_a_frozen_dataclass_is_rechecked():
    settings = dataclasses.make_dataclass("Settings", ["values"], frozen=True)([1])

    @cl.kernel
    def kernel(out):
        out[0] = settings.values[0]

    assert result_of(kernel) == 1
    settings.values[0] = 2
    assert result_of(kernel) == 2


OFFSET = 1.0


def test_every_kind_of_captured_value_is_rechecked(monkeypatch):
    cell, settings, table, weights = 10, types.SimpleNamespace(scale=1, deep=1), {"k": [0]}, np.zeros(2)

    def helper(extra=0):
        return extra

    def at_compile_time():
        return OFFSET * 0.5

    @cl.kernel
    def kernel(out):
        out[0] = cell + OFFSET + settings.scale + table["k"][0] + weights[1] + helper()
        out[0] += cl.static_eval(settings.deep + at_compile_time())

    def expected():
        out = zeros(1, cl.float64)
        kernel.__wrapped__(out)
        return out[0]

    def set_cell():
        nonlocal cell
        cell = 20

    edits = [
        set_cell,
        lambda: monkeypatch.setitem(globals(), "OFFSET", 3.0),
        lambda: setattr(settings, "scale", 100),
        lambda: setattr(settings, "deep", 200),
        lambda: table["k"].insert(0, 1000),
        lambda: weights.fill(4000),
        lambda: setattr(helper, "__defaults__", (10_000,)),
        lambda: setattr(helper, "__code__", (lambda extra: extra * 2).__code__),
    ]
    results = [result_of(kernel)]
    for edit in edits:
        edit()
        results.append(result_of(kernel))
        assert results[-1] == expected() != results[-2]


def test_an_unchanged_kernel_is_compiled_once():
    compilations = []
    config = types.SimpleNamespace(values=[1.5, float("nan")], describe=textwrap.dedent)

    @cl.kernel
    def kernel(out, n):
        cl.static_eval(compilations.append(config.describe("x")))
        out[0] = config.values[0] + n

    assert [result_of(kernel, n) for n in (0, 1, 16)] == [1.5, 2.5, 17.5]
    assert len(compilations) == 1
