"""The simulator reads the PTX from before these rewrites, so only a GPU shows whether they work."""

import itertools

import numpy as np
import pytest

import cudalang as cl
from cudalang import dtypes
from cudalang.backend import ptxas_workarounds
from support import assert_same_bits, compile_for, evaluate, zeros

FLOATS = (cl.float16, cl.bfloat16, cl.float32, cl.float64)
TRUTH_VALUES = {
    "proven": lambda x: cl.int32(x > 0),
    "found by libNVVM": lambda x: cl.int32(x > 0) ^ 9 ^ 8 ^ 1,
    "chosen by a branch": lambda x: (3 if x > 0 else 2) ^ (x - x + 2),
}


def reinterpretations(truth):
    """Each takes x > 0 through a bitcast between two conversions; beside it is NumPy's way."""
    for real, other in itertools.permutations(FLOATS, 2):
        bits = dtypes.SIGNED_OF_WIDTH[real.bitwidth]
        as_real, as_bits, as_other = map(dtypes.numpy_dtype, (real, bits, other))
        yield (
            lambda x, real=real, bits=bits, other=other: other(cl.bitcast(real(truth(x)), bits)),
            lambda x, types=(as_real, as_bits, as_other): x.astype(types[0]).view(types[1]).astype(types[2]),
            other,
        )
        yield (
            lambda x, real=real, bits=bits, other=other: other(cl.bitcast(bits(truth(x)), real)),
            lambda x, types=(as_bits, as_real, as_other): x.astype(types[0]).view(types[1]).astype(types[2]),
            other,
        )


@pytest.mark.filterwarnings("ignore:overflow")
@pytest.mark.parametrize("name", TRUTH_VALUES)
def test_the_bits_of_a_truth_value(name):
    x = np.array([-4, 0, 7], np.int32)
    for function, expected, dtype in reinterpretations(TRUTH_VALUES[name]):
        assert_same_bits(evaluate(function, x, out=dtype), expected(x > 0))


def test_only_conversions_of_possible_truth_values_are_guarded():
    def guards(convert):
        def kernel(x, out):
            out[0] = convert(x[0])

        ptx = compile_for("sm_90a", kernel, zeros(1), zeros(1, cl.float64), keep_ptx=True).ptx
        rewritten = ptxas_workarounds.apply(ptx)
        assert rewritten.count("\n") == ptx.count("\n")
        return rewritten.count("max.u32 %same")

    assert guards(lambda x: cl.bitcast(cl.int32(x > 0), cl.float32)) == 1
    assert guards(lambda x: cl.bitcast(x + 1, cl.float32)) == guards(lambda x: x) == 0
