"""Hopper's asynchronous multiplication by a warpgroup."""

from typing import Any

from cudalang.isa.gates import ANYWHERE, Gate
from cudalang.isa.instruction import SYNCHRONIZES, Choice, Effects, Instruction
from cudalang.isa.rows.common import FLAG
from cudalang.isa.rows.matrix import ELEMENT_BITS, PARTNERS, register_type, type_conflict

HOPPER = Gate(chips=(90,))
MAX_PENDING_GROUPS = 7  # what the hardware's wait can count
_INPUT_TYPES = tuple(type for type in PARTNERS if type != "f64")


def _rule(m: Any) -> str | None:
    if (m.transpose_a or m.transpose_b) and ELEMENT_BITS[m.a_type] != 16:
        return "only 16-bit operands can be transposed"
    if m.transpose_a and m.a_in_registers:
        return "transpose_a applies to an operand in shared memory, not to a Vector"
    if m.d_type == "s32" and m.negate:
        return "negate applies to floats only"
    if m.d_type == "s32" and m.n > 32 and m.n % 16:
        return f"with integers, n above 32 must be a multiple of 16, not {m.n}"
    return type_conflict(m)


def _fields(m: Any) -> dict[str, Choice]:
    immediates = [] if m.d_type == "s32" else [-1 if m.negate else 1, 1]
    if ELEMENT_BITS[m.a_type] == 16:
        immediates += [m.transpose_b] if m.a_in_registers else [m.transpose_a, m.transpose_b]
    return {
        "k": 256 // ELEMENT_BITS[m.a_type],
        "registers": f"{register_type(m.d_type)}*{m.n * ELEMENT_BITS[m.d_type] // 64}",
        "immediates": "".join(f", {number:d}" for number in immediates),
    }


WGMMA = Instruction(
    "wgmma.mma_async.m64n<n>k<k><saturate?.satfinite>.<d_type>.<a_type>.<b_type><a_in_registers?.rs|.ss>",
    "wgmma.mma_async.sync.aligned.m64n<n>k<k><saturate?.satfinite>.<d_type>.<a_type>.<b_type>"
    " {$+d:<registers>}, <a_in_registers?{$a:b32*4}|$a:b64>, $b:b64, $accumulate:pred<immediates>;",
    HOPPER,
    SYNCHRONIZES,
    rule=_rule,
    derived=_fields,
    n=range(8, 257, 8),
    a_type=_INPUT_TYPES,
    b_type=_INPUT_TYPES,
    d_type=("f32", "f16", "s32"),
    a_in_registers=FLAG,
    transpose_a=FLAG,
    transpose_b=FLAG,
    negate=FLAG,
    saturate=FLAG,
)
FENCE = Instruction("wgmma.fence.sync.aligned", "wgmma.fence.sync.aligned;", HOPPER, SYNCHRONIZES)
COMMIT = Instruction(
    "wgmma.commit_group.sync.aligned", "wgmma.commit_group.sync.aligned;", HOPPER, SYNCHRONIZES
)
WAIT = Instruction(
    "wgmma.wait_group.sync.aligned",
    "wgmma.wait_group.sync.aligned <pending>;",
    HOPPER,
    SYNCHRONIZES,
    pending=range(MAX_PENDING_GROUPS + 1),
)
# Signals no event, but ptxas moves no instruction across it.
SCHEDULING_BARRIER = Instruction("pm.event.mask", "pmevent.mask 0;", ANYWHERE, Effects.MEMORY)

# No instruction, only a point in program order at which libNVVM must consider registers written
# ("define"), read ("use") or both ("tie"). It knows nothing else of their asynchronous use.
PIN = Instruction(
    "wgmma.pin.<action>",
    "// $<mode>registers:<type>*<count>",
    ANYWHERE,
    Effects.MEMORY,
    derived=lambda m: {"mode": {"tie": "+", "define": "=", "use": ""}[m.action]},
    action=("tie", "define", "use"),
    type=("f32", "b32"),
    count=range(1, 129),
)
# libNVVM would copy one register of zero into all accumulators, and ptxas then waits for the first of
# them before it starts the next. Like PIN it opens with a comment, which keeps it out of the catalog.
ZERO = Instruction(
    "wgmma.zero", "// accumulator\nmov.b32 $=zero:<type>, 0;", ANYWHERE, Effects.ORDERED, type=("f32", "b32")
)
