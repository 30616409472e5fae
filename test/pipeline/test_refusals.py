import pytest

import cudalang as cl
from cudalang import pipeline
from cudalang.pipeline import CpAsync, State, Tcgen05, Threads, Tma, Warps, Wgmma, create
from support import compile_for, refused


def ring():
    return create(2, Threads(1), Threads(1))


MISTAKES = {
    "stages must be a positive": lambda: create(0, Threads(1), Threads(1)),
    "stages must be a positive compile-time": lambda: create(cl.thread_index(0), Threads(1), Threads(1)),
    "count must be a positive": lambda: Warps(0),
    "count must be a positive compile-time": lambda: Threads(cl.thread_index(0)),
    "from Wgmma to Threads": lambda: create(2, Wgmma(1), Threads(1)),
    "from Threads to CpAsync": lambda: create(2, Threads(1), CpAsync(1)),
    "from Tcgen05 to Tma": lambda: create(2, Tcgen05(), Tma()),
    "from int to int": lambda: create(2, 1, 32),
    "same cta_group": lambda: create(2, Tcgen05(), Tcgen05("CTA_2")),
    "cta_group must be": lambda: Tcgen05(3),
    "needs the tiles": lambda: create(2, Tma(), Warps(1)),
    "a tile is": lambda: Tma(cl.thread_index(0)),
    "multicast must be": lambda: Tma(16, multicast=(3,)),
    "only a producer can multicast": lambda: create(2, Warps(1), Tma(multicast=True)),
    "cp.async cannot": lambda: create(2, CpAsync(1), Tcgen05("CTA_2")),
    "cluster's shape at compile time": lambda: create(2, Tma(16, multicast=True), Warps(1)),
    "needs 256 threads, but the block has 128": lambda: create(2, Tma(16), Wgmma(2)),
    "empty_count must be": lambda: create(2, Warps(1), Warps(1), empty_count=0),
    "a stage can expect": lambda: create(2, Tma(1 << 20), Warps(1)),
    "is for 3 stages": lambda: ring().wait(State(3)),
    "expected a State, but": lambda: ring().acquire(pipeline.Stage(0, None)),
    "expected a State or a Stage": lambda: ring().release(0),
    "only a Tma producer counts bytes": lambda: ring().acquire(State(2), bytes=16),
    "cannot go backwards": lambda: State(2).advance(-1),
    "axis must be": lambda: pipeline.multicast_mask(3),
    "the roles need 160 threads": lambda: pipeline.warp_roles(4, 1),
    "warps are positive": lambda: pipeline.warp_roles(1, 0),
    "multiple of four warps": lambda: pipeline.warp_roles(1, 3)[1].warpgroup_index,
    "band must be positive": lambda: pipeline.TileScheduler(4, 4, 0),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_mistake(message):
    mistake = MISTAKES[message]

    @cl.kernel(thread_count=128)
    def kernel():
        mistake()

    with refused(cl.CudaLangError, message):
        compile_for("sm_100a", kernel)


@pytest.mark.parametrize(("cluster", "message"), [(3, "even size, not 3"), ((3, 2), "straddle")])
def test_pairs_must_fit_the_cluster(cluster, message):
    @cl.kernel(block_in_cluster_count=cluster)
    def kernel():
        create(2, Tma(16, multicast=(0, 1)), Tcgen05("CTA_2"))

    with refused(cl.TypeCheckingError, message, at="create("):
        compile_for("sm_100a", kernel)


def test_an_agent_that_the_target_lacks():
    def kernel():
        create(2, Tma(16), Threads(1)).acquire(State(2))

    with refused(cl.UnsupportedFeatureError, "sm_80", at="acquire"):
        compile_for("sm_80", kernel)
