"""TMA: one thread starts the copy of a whole tile."""

from typing import Any

from cudalang.isa.gates import SM90
from cudalang.isa.instruction import Effects, Instruction
from cudalang.isa.rows.common import FLAG

_RANKS = (2, 1, 3, 4, 5)


def _load_rule(m: Any) -> str | None:
    if m.multicast and m.space != "shared::cluster":
        return "multicast_mask needs a SHARED_CLUSTER destination"
    return None


TENSOR_LOAD = Instruction(
    "cp.async.bulk.tensor.g2s.<space>.tile.<rank>d",
    "cp.async.bulk.tensor.<rank>d.<space>.global.tile.mbarrier::complete_tx::bytes"
    "<multicast?.multicast::cluster><hinted?.L2::cache_hint>"
    " [$dst:<space>], [$tensor_map:generic, {$coordinates:s32*<rank>}], [$mbar:shared]"
    "<multicast?, $multicast_mask:u16><hinted?, $cache_policy:u64>;",
    SM90,
    Effects.MEMORY,
    rule=_load_rule,
    rank=_RANKS,
    space=("shared::cta", "shared::cluster"),
    multicast=FLAG,
    hinted=FLAG,
)
TENSOR_STORE = Instruction(
    "cp.async.bulk.tensor.s2g.tile.<rank>d",
    "cp.async.bulk.tensor.<rank>d.global.shared::cta.tile.bulk_group<hinted?.L2::cache_hint>"
    " [$tensor_map:generic, {$coordinates:s32*<rank>}], [$src:shared]<hinted?, $cache_policy:u64>;",
    SM90,
    Effects.MEMORY,
    writes=("tensor_map",),
    rank=_RANKS,
    hinted=FLAG,
)
COMMIT_GROUP = Instruction("cp.async.bulk.commit.group", "cp.async.bulk.commit_group;", SM90, Effects.MEMORY)
WAIT_GROUP = Instruction(
    "cp.async.bulk.wait.group<read?.read>",
    "cp.async.bulk.wait_group<read?.read> <groups>;",
    SM90,
    Effects.MEMORY,
    read=FLAG,
    groups=range(64),
)
PREFETCH_TENSOR_MAP = Instruction(
    "prefetch.tensormap", "prefetch.tensormap [$tensor_map:generic];", SM90, Effects.ORDERED
)
