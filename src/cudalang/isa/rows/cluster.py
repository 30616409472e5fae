"""Clusters: their barrier, their blocks' shared memory, and taking over clusters that have not started."""

from cudalang.isa.gates import SM90
from cudalang.isa.instruction import SYNCHRONIZES, Instruction
from cudalang.isa.rows.common import FLAG

ARRIVE = Instruction(
    "barrier.cluster.arrive<relaxed?.relaxed><aligned?.aligned>",
    "barrier.cluster.arrive<relaxed?.relaxed><aligned?.aligned>;",
    SM90,
    SYNCHRONIZES,
    relaxed=FLAG,
    aligned=FLAG,
)
WAIT = Instruction(
    "barrier.cluster.wait<aligned?.aligned>",
    "barrier.cluster.wait<aligned?.aligned>;",
    SM90,
    SYNCHRONIZES,
    aligned=FLAG,
)
RANK_REGISTER = Instruction(
    "read.ptx.sreg.cluster.<register>",
    "mov.u32 $=value:s32, %cluster_<register>;",
    SM90,
    register=("ctarank", "nctarank"),
)
MAP_GENERIC = Instruction("mapa", "mapa.u64 $=mapped:generic, $address:generic, $rank:u32;", SM90)
MAP_SHARED = Instruction(
    "mapa.shared.cluster",
    "mapa.shared::cluster.u32 $=mapped:shared::cluster, $address:shared::cluster, $rank:u32;",
    SM90,
)
