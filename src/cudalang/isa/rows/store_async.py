"""Stores that the thread does not wait for, and the fence for writes that cross the fabric between GPUs."""

from cudalang.isa.gates import ANYWHERE, SM90, SM100, Gate
from cudalang.isa.instruction import Effects, Instruction

_PTX_93 = Gate(100, ptx=93)

STORE_CLUSTER = Instruction(
    "st.async.shared.cluster.v<count>.b<bits>",
    "st.async.shared::cluster.mbarrier::complete_tx::bytes<vector?.v<count>>.b<bits>"
    " [$address:shared::cluster], <vector?{>$values:b<bits>*<count><vector?}>, [$mbar:shared::cluster];",
    SM90,
    Effects.MEMORY,
    rule=lambda m: "one store moves at most 16 bytes" if m.bits * m.count > 128 else None,
    derived=lambda m: {"vector": m.count > 1},
    count=(1, 2, 4),
    bits=(32, 64),
)
STORE_GLOBAL = Instruction(
    "<multimem?multimem.>st.async.<scope>.global.b<bits>",
    "<byte?{ .reg .b8 low; cvt.u8.u16 low, $value:b16; ><multimem?multimem.>st.async.release.<scope>.global"
    ".b<bits> [$address:global], <byte?low; }|$value:b<bits>;>",
    SM100,
    Effects.MEMORY,
    derived=lambda m: {"byte": m.bits == 8},
    writes=("address",),
    multimem={False: ANYWHERE, True: _PTX_93},
    scope=("gpu", "sys"),
    bits=(32, 8, 16, 64),
)
FENCE_FABRIC = Instruction(
    "fence.proxy.<proxies>.alias.<order>.sys",
    "fence.proxy.<proxies>.alias.<order>.sys;",
    _PTX_93,
    Effects.MEMORY,
    proxies=("generic::fabric", "fabric::generic", "fabric::fabric"),
    order=("release", "acquire"),
)
