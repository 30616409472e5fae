"""Writes programs of short formulas. Each repeats a few operators, as those do that ptxas fuses into one."""

import random as randomness

from random_kernels.expressions import interesting
from random_kernels.numbers import FLOAT, FLOATS, INTEGERS, TYPES, float32, int32
from random_kernels.programs import COLUMNS, SLOTS, program

# x, y, z and w are operands of the type T. U is any type, n a shift, and k a divisor.
_OF_ANY_TYPE = (
    *("({x} + {y})", "({x} - {y})", "({x} * {y})", "(-{x})", "abs({x})"),
    *("cl.minimum({x}, {y})", "cl.maximum({x}, {y})", "min({x}, {y})", "max({x}, {y})"),
    *("cl.where({x} {compared} {y}, {z}, {w})", "{T}({x} {compared} {y})", "{T}({U}({x}))"),
)
_OF_INTEGERS = (
    *("({x} & {y})", "({x} | {y})", "({x} ^ {y})", "(~{x})", "({x} // {k})", "({x} % {k})"),
    *("({x} << {n})", "({x} >> {n})", "({x} << ({y} & 31))", "({x} >> ({y} & 31))"),
)
_OF_WIDE_INTEGERS = ("cl.mul_hi({x}, {y})", "{T}(cl.popcount({x}))", "{T}(cl.count_leading_zeros({x}))")
_OF_FLOATS = ("({x} / {y})", "cl.fma({x}, {y}, {z})", "cl.floor({x})", "cl.copysign({x}, no_nan({y}))")


def _operators(dtype):
    if dtype.rank == FLOAT:
        return _OF_ANY_TYPE + _OF_FLOATS
    return _OF_ANY_TYPE + _OF_INTEGERS + _OF_WIDE_INTEGERS * (dtype.bits >= 32)


def _formula(random, dtype, row, result):
    """Its inputs are loaded anew, so that it shares nothing with the formula before it."""
    lines = [f"a, b, c = {', '.join(f'{row}[{at}]' for at in random.sample(range(COLUMNS), 3))}"]
    other = random.choice([each for each in TYPES if each.rank == dtype.rank])
    types = random.choice(([dtype], [dtype, other]))  # that the steps compute in
    constants = [f"{dtype}({random.choice((0, 1, -1, interesting(random, dtype)))})" for _ in range(2)]
    operators = random.sample(_operators(min(types, key=lambda each: each.bits)), random.randint(2, 3))
    operands = ["a", "b", "c"]
    for step in range(random.randint(2, 5)):
        operator, working = random.choice(operators), random.choice(types)
        slots = [slot for slot in "xyzw" if f"{{{slot}}}" in operator]
        chosen = {slot: random.choice(operands * 2 + constants) for slot in slots}
        chosen[random.choice(slots)] = operands[-1]
        text = operator.format(
            **{slot: f"{working}({each})" if len(types) > 1 else each for slot, each in chosen.items()},
            T=working,
            U=random.choice(TYPES),
            n=random.randrange(working.bits),
            k=f"{working}({interesting(random, working) or 3})",
            compared=random.choice(("<", "<=", ">", ">=", "==", "!=")),
        )
        lines.append(f"v{step} = {text}")
        operands.append(f"v{step}")
    return "; ".join([*lines, f"{result} = {operands[-1]}"])


def generate(seed):
    random = randomness.Random(seed)
    types = random.choice([*INTEGERS, *[int32] * 4]), random.choice([*FLOATS, float32])
    lines = ["t = cl.thread_index(0)", "row0, row1 = arrays[0][t], arrays[1][t]"]
    for slot in range(SLOTS):
        lines.append(_formula(random, types[0], "row0", f"integers[t, {slot}]"))
        lines.append(_formula(random, types[1], "row1", f"floats[t, {slot}]"))
    return program(seed, [], [(each, "rows") for each in types], lines)
