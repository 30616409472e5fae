"""Block barriers and fences."""

from cudalang.isa.gates import ANYWHERE, SM90
from cudalang.isa.instruction import SYNCHRONIZES, Effects, Instruction
from cudalang.isa.rows.common import FLAG, SCOPES

BLOCK_SYNC = Instruction(
    "barrier.cta.sync<aligned?.aligned>.<counted?count|all>",
    "barrier.sync<aligned?.aligned> $barrier:u32<counted?, $threads:u32>;",
    effects=SYNCHRONIZES,
    aligned=FLAG,
    counted=FLAG,
)
FIRST_BARRIER = Instruction("barrier0", "bar.sync 0;", effects=SYNCHRONIZES)
BLOCK_ARRIVE = Instruction(
    "barrier.cta.arrive<aligned?.aligned>.count",
    "barrier.arrive<aligned?.aligned> $barrier:u32, $threads:u32;",
    effects=SYNCHRONIZES,
    aligned=FLAG,
)
BLOCK_REDUCE = Instruction(
    "barrier.cta.red.<op><aligned?.aligned>.<counted?count|all>",
    "barrier.red.<op><aligned?.aligned>.<sum?u32|pred> $=result:<sum?s32|pred>,"
    " $barrier:u32, <counted?$threads:u32, >$predicate:pred;",
    effects=SYNCHRONIZES,
    derived=lambda m: {"sum": m.op == "popc"},
    op=("popc", "and", "or"),
    aligned=FLAG,
    counted=FLAG,
)

FENCE = Instruction(
    "fence.<order>.<scope>",
    "fence.<order>.<scope>;",
    effects=Effects.MEMORY,
    order={"sc": ANYWHERE, "acq_rel": ANYWHERE, "acquire": SM90, "release": SM90},
    scope=SCOPES,
)
MEMORY_BARRIER = Instruction(
    "membar.<level>", "membar.<level>;", effects=Effects.MEMORY, level=("gl", "cta", "sys")
)
FENCE_MBARRIER_INIT = Instruction(
    "fence.mbarrier_init.release.cluster", "fence.mbarrier_init.release.cluster;", SM90, Effects.MEMORY
)
FENCE_SHARED = Instruction(
    "fence<proxy?.proxy.async_generic>.<order>.sync_restrict.space.<block>.scope.cluster",
    "fence<proxy?.proxy.async::generic>.<order>.sync_restrict::shared::<block>.cluster;",
    SM90,
    Effects.MEMORY,
    derived=lambda m: {"block": "cta" if m.order == "release" else "cluster"},
    order=("release", "acquire"),
    proxy=FLAG,
)
FENCE_PROXY = Instruction(
    "fence.proxy.<proxy>",
    "fence.proxy.<proxy>;",
    effects=Effects.MEMORY,
    proxy={
        "alias": ANYWHERE,
        **dict.fromkeys(("async", "async.global", "async.shared::cta", "async.shared::cluster"), SM90),
    },
)
FENCE_TENSOR_MAP = Instruction(
    "fence.proxy.tensormap_generic.<order>.<scope>",
    "fence.proxy.tensormap::generic.<order>.<scope><ranged? [$address:generic], 128>;",
    SM90,
    Effects.MEMORY,
    derived=lambda m: {"ranged": m.order == "acquire"},
    order=("release", "acquire"),
    scope=SCOPES,
)
