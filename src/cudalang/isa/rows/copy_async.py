"""cp.async: each thread copies a few bytes from global to shared memory."""

from typing import Any

from cudalang.isa.gates import SM80
from cudalang.isa.instruction import Effects, Instruction
from cudalang.isa.rows.common import FLAG


def _copy_rule(m: Any) -> str | None:
    if m.partial and m.optional:
        return "a copy takes source_bytes or ignore_source, but not both"
    return "cache_global needs a copy of 16 bytes" if m.cache == "cg" and m.bytes != 16 else None


COPY = Instruction(
    "cp.async.<cache>.shared.global.<bytes><partial?.s><optional?.ignore>",
    "cp.async.<cache>.shared.global [$dst:shared], [$src:global], <bytes><partial?, $source_bytes:u32>"
    "<optional?, $ignore_source:pred>;",
    SM80,
    Effects.MEMORY,
    rule=_copy_rule,
    cache=("ca", "cg"),
    bytes=(16, 4, 8),
    partial=FLAG,
    optional=FLAG,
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
