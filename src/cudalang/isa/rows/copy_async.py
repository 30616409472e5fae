"""cp.async: each thread copies a few bytes from global to shared memory."""

from cudalang.isa.gates import SM80
from cudalang.isa.instruction import Effects, Instruction
from cudalang.isa.rows.common import FLAG

COPY = Instruction(
    "cp.async.<cache>.shared.global.<bytes><partial?.s>",
    "cp.async.<cache>.shared.global [$dst:shared], [$src:global], <bytes><partial?, $source_bytes:u32>;",
    SM80,
    Effects.MEMORY,
    rule=lambda m: "cache_global needs a copy of 16 bytes" if m.cache == "cg" and m.bytes != 16 else None,
    cache=("ca", "cg"),
    bytes=(16, 4, 8),
    partial=FLAG,
)
COMMIT_GROUP = Instruction("cp.async.commit.group", "cp.async.commit_group;", SM80, Effects.MEMORY)
WAIT_GROUP = Instruction(
    "cp.async.wait.group", "cp.async.wait_group <groups>;", SM80, Effects.MEMORY, groups=range(64)
)
WAIT_ALL = Instruction("cp.async.wait.all", "cp.async.wait_all;", SM80, Effects.MEMORY)
MBARRIER_ARRIVE = Instruction(
    "cp.async.mbarrier.arrive<no_increment?.noinc>.shared",
    "cp.async.mbarrier.arrive<no_increment?.noinc>.shared.b64 [$mbar:shared];",
    SM80,
    Effects.MEMORY,
    no_increment=FLAG,
)
