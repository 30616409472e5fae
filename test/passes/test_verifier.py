"""The verifier accepts what the compiler builds, and names each kind of damage to it."""

import numpy as np
import pytest

import cudalang as cl
from cudalang.ir import hir, verifier
from cudalang.ir.nodes import Operation
from cudalang.passes.order import PASSES
from support import compile_for


def kernel(x, n):
    total = cl.float32(0)
    for at in range(n):
        if x[at] > 0:
            total += x[at]
    x[cl.thread_index(0)] = total


def compile_it():
    return compile_for("sm_90a", kernel, np.zeros(8, np.float32), 4)


def first(function, kind):
    return next(op for op in function.body.walk() if type(op) is kind)


def use_a_value_of_one_arm(f):
    first(f, hir.Store).operands[1] = first(f, hir.Binary).result


def use_a_value_before_its_definition(f):
    operations = first(f, hir.For).body.operations
    operations.insert(0, operations.pop(operations.index(first(f, hir.Load))))


def jump_to_a_finished_loop(f):
    loop = first(f, hir.For)
    f.body.operations[-1] = hir.Yield(target=loop).connect(loop.results, [], None)


def add_an_int_to_a_float(f):
    first(f, hir.Binary).operands[1] = first(f, hir.For).index


DAMAGE = [
    (use_a_value_of_one_arm, "store .*not defined on every path"),
    (use_a_value_before_its_definition, "load .*not defined on every path"),
    (jump_to_a_finished_loop, "yield .*does not enclose it"),
    (add_an_int_to_a_float, r"binary \[float32, int32\] -> \[float32\]: its types are wrong"),
    (lambda f: first(f, hir.Continue).operands.clear(), "continue .*types are wrong"),
    (lambda f: first(f, hir.Intrinsic).results.clear(), "intrinsic .*types are wrong"),
    (lambda f: first(f, hir.If).regions[1].operations.pop(), "if .*region does not end"),
    (lambda f: first(f, hir.If).regions.pop(), "if .*wrong number of regions"),
    (lambda f: f.body.operations.pop(), "the kernel: its region does not end"),
    (lambda f: f.body.operations.append(hir.Trap().connect([], [], None)), "trap .*no path reaches it"),
    (lambda f: setattr(first(f, hir.Load), "alignment", "4"), "attribute alignment is wrong"),
    (lambda f: delattr(first(f, hir.Load), "alignment"), "attribute alignment is wrong"),
    (lambda f: setattr(first(f, hir.Load), "aligned", 4), "attribute aligned is wrong"),
    (lambda f: setattr(first(f, hir.Compare), "predicate", "greater"), "attribute predicate is wrong"),
    (lambda f: setattr(first(f, hir.Load).result, "op", None), "a result is another's"),
]


@pytest.mark.parametrize(("damage", "report"), DAMAGE)
def test_damage_is_blamed_on_its_pass(monkeypatch, damage, report):
    monkeypatch.setitem(PASSES, "far-indices", damage)
    with pytest.raises(cl.InternalError, match=f"wrong after far-indices: .*({report})"):
        compile_it()


def test_it_runs_after_every_pass_but_only_when_asked(monkeypatch):
    seen = []
    monkeypatch.setattr("cudalang.passes.order.verify", lambda function, after, known: seen.append(after))
    compile_it()
    monkeypatch.delenv("CUDALANG_VERIFY")
    compile_it()
    assert seen == list(PASSES)


def test_every_operation_has_a_rule():
    kinds = [each for each in vars(hir).values() if isinstance(each, type) and issubclass(each, Operation)]
    leaves = [kind for kind in kinds if not kind.__subclasses__()]
    assert len(leaves) > 25
    assert [kind for kind in leaves if not verifier._RULES.keys() & kind.__mro__[:2]] == []
