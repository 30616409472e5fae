"""A ring of stages, each with an mbarrier that says it is full and one that says it is empty."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import cudalang as cl
from cudalang.pipeline.agents import Consumer, CpAsync, Producer, Tcgen05, Threads, Tma, Warps, Wgmma
from cudalang.pipeline.topology import cluster_shape, own_mask, peer_masks

_WARPGROUP = 128


@dataclass(frozen=True)
class State:
    """A place in a ring: a stage's index, and the parity of the laps completed. Loops can carry it."""

    stages: cl.Constant[int]
    index: Any = 0
    phase: Any = 0

    def advance(self, count: Any = 1) -> State:
        """The state `count` stages further on. `count` is not negative."""
        if cl.static_eval(type(count) is int and count == 1) and self.stages & (self.stages - 1):
            wraps = self.index == self.stages - 1
            return State(self.stages, 0 if wraps else self.index + 1, self.phase ^ wraps)
        laps, index = divmod(self.index + count, self.stages)
        return State(self.stages, index, self.phase ^ (laps & 1))


@dataclass(frozen=True)
class Stage:
    """A stage that the caller may fill or read."""

    index: Any
    barrier: Any  # the mbarrier that copies into it complete on
    elected: Any = True  # whether this lane should issue those copies


@dataclass(frozen=True)
class Pipeline:
    """Made by `create`. A producer acquires and commits each stage; a consumer waits for it and releases it."""

    stages: cl.Constant[int]
    producer: Producer
    consumer: Consumer
    full: Any
    empty: Any

    def start(self) -> State:
        """The first state, for producers and consumers alike."""
        return State(self.stages)

    def full_barrier(self, at: State | Stage) -> Any:
        """This block's mbarrier that completes when the stage is full."""
        return self.full.pointer(at.index)

    def empty_barrier(self, at: State | Stage) -> Any:
        """This block's mbarrier that completes when the stage is empty."""
        return self.empty.pointer(at.index)

    @property
    def arrival_mask(self) -> Any:
        """The blocks of the cluster that this block's consumers release each stage to."""
        if _stays_in_block(self.producer, self.consumer):
            return 1 << cl.block_rank_in_cluster()
        return own_mask(_release_masks(self.producer, self.consumer))

    def try_acquire(self, state: State) -> Any:
        """Whether the stage is empty already. Pass the answer to `acquire`."""
        return cl.mbarrier_test_wait_parity(self.empty_barrier(state), state.phase ^ 1, scope=self._scope())

    def acquire(self, state: State, ready: Any = False) -> Stage:
        """Wait until the stage is empty. For TMA, also make it expect its bytes."""
        if not ready:
            cl.mbarrier_wait_parity(
                self.empty_barrier(state), state.phase ^ 1, scope=self._scope(), time_hint=None
            )
        self._after_waiting(self.producer, self.consumer)
        barrier, producer = self.full_barrier(state), self.producer
        if not isinstance(producer, Tma):
            return Stage(state.index, barrier)
        elected = cl.elect_sync() if producer.whole_warp else True
        paired = _is_paired(self.consumer)
        if elected and (not paired or cl.block_rank_in_cluster() % 2 == 0):
            cl.mbarrier_arrive_expect_transaction(barrier, producer.bytes * (2 if paired else 1))
        return Stage(state.index, cl.map_shared_to_leader_block(barrier) if paired else barrier, elected)

    def commit(self, stage: Stage | State) -> None:
        """Mark the stage full, once the work started on it is done. TMA loads do that themselves."""
        barrier, producer = self.full_barrier(stage), self.producer
        if isinstance(producer, CpAsync):
            cl.copy_async_mbarrier_arrive_no_increment(barrier)
        elif isinstance(producer, Tcgen05):
            mask = own_mask(peer_masks(False, True)) if _is_paired(producer) else None
            cl.tcgen05_commit(barrier, multicast_mask=mask, cta_group=producer.cta_group)
        elif not isinstance(producer, Tma):
            if not isinstance(self.consumer, Threads | Warps):
                cl.fence_proxy_bidirectional("ASYNC", restriction=cl.FenceRestriction.shared_block())
            self._arrive(producer, self.consumer, barrier)

    def producer_tail(self, state: State) -> None:
        """Wait until every stage before `state` has been released.

        A block must not exit while another may still arrive on its barriers, so a cluster needs this.
        """
        for _ in cl.static_iter(range(self.stages)):
            cl.mbarrier_wait_parity(
                self.empty_barrier(state), state.phase ^ 1, scope=self._scope(), time_hint=None
            )
            state = state.advance()

    def try_wait(self, state: State) -> Any:
        """Whether the stage is full already. Pass the answer to `wait`."""
        return cl.mbarrier_test_wait_parity(self.full_barrier(state), state.phase, scope=self._scope())

    def wait(self, state: State, ready: Any = False) -> Stage:
        """Wait until the stage is full."""
        if not ready:
            cl.mbarrier_wait_parity(
                self.full_barrier(state), state.phase, scope=self._scope(), time_hint=None
            )
        if isinstance(self.producer, CpAsync) and not isinstance(self.consumer, Threads | Warps):
            cl.fence_proxy_bidirectional("ASYNC", restriction=cl.FenceRestriction.shared_block())
        self._after_waiting(self.consumer, self.producer)
        elected = cl.elect_sync() if isinstance(self.consumer, Tma) and self.consumer.whole_warp else True
        return Stage(state.index, self.full_barrier(state), elected)

    def release(self, stage: Stage | State) -> None:
        """Mark the stage empty. For tcgen05 and TMA, that happens once the work started on it has read it."""
        barrier, consumer = self.empty_barrier(stage), self.consumer
        if isinstance(consumer, Tcgen05):
            mask = None if _stays_in_block(self.producer, consumer) else self.arrival_mask
            cl.tcgen05_commit(barrier, multicast_mask=mask, cta_group=consumer.cta_group)
            return
        if isinstance(consumer, Tma):
            cl.copy_async_bulk_commit_group()
            cl.copy_async_bulk_wait_group(0, read=True)
        self._arrive(consumer, self.producer, barrier)

    def consumer_tail(self, state: State) -> None:
        """Wait until all consumers have released every stage before `state`, so that its memory can be reused.

        Under a two-CTA tcgen05 producer only the even block learns this, and the odd one does not wait.
        """
        if not _is_paired(self.producer) or cl.block_rank_in_cluster() % 2 == 0:
            self.producer_tail(state)

    def _scope(self) -> str:
        """Cluster scope costs a fence, and only ordinary accesses by another block's threads need it."""
        by_threads = isinstance(self.producer, Threads | Warps) or isinstance(self.consumer, Threads | Warps)
        is_remote = _multicast(self.producer) is not False or _is_paired(self.consumer)
        return "CLUSTER" if by_threads and is_remote else "BLOCK"

    def _after_waiting(self, agent: Any, other: Any) -> None:
        if isinstance(agent, Tcgen05) or isinstance(other, Tcgen05):
            cl.tcgen05_fence_after_thread_sync()

    def _arrive(self, agent: Any, other: Any, barrier: Any) -> None:
        if isinstance(other, Tcgen05):
            cl.tcgen05_fence_before_thread_sync()
        if isinstance(agent, Warps) or (isinstance(agent, Tma) and agent.whole_warp):
            cl.syncwarp()
            member = cl.lane_index()
        else:
            member = cl.linear_thread_index() % _WARPGROUP if isinstance(agent, Wgmma) else None
        masks = peer_masks(_multicast(other))
        if len(masks) == 1:
            if member is None or member == 0:
                leader = (
                    cl.map_shared_to_cluster(barrier, cl.block_rank_in_cluster() & ~1)
                    if _is_paired(other)
                    else barrier
                )
                cl.mbarrier_arrive(leader, scope=self._scope())
            return
        # Where a group arrives as one, its member r does so at block r.
        for rank in cl.static_iter(range(len(masks)) if member is None else [member]):
            if rank < len(masks) and (_multicast(other) is True or own_mask(masks) >> rank & 1):
                cl.mbarrier_arrive(cl.map_shared_to_cluster(barrier, rank), scope=self._scope())


def _multicast(agent: Any) -> Any:
    return agent.multicast if isinstance(agent, Tma) else False


def _is_paired(agent: Any) -> bool:
    return isinstance(agent, Tcgen05) and agent.cta_group in (cl.CTAGroup.CTA_2, "CTA_2")


def _stays_in_block(producer: Any, consumer: Any) -> bool:
    return len(_release_masks(producer, consumer)) == 1


def _release_masks(producer: Any, consumer: Any) -> tuple[int, ...]:
    return peer_masks(_multicast(producer), _is_paired(consumer))


@cl.static_def
def _arrival_counts(producer: Any, consumer: Any) -> tuple[int, int]:
    """On a full barrier, and on an empty one."""
    if not isinstance(producer, Producer) or not isinstance(consumer, Consumer):
        raise cl.TypeCheckingError(
            f"a pipeline cannot go from {type(producer).__name__} to {type(consumer).__name__}",
            "A producer is Threads, Warps, CpAsync, Tma or Tcgen05; a consumer Threads, Warps, Wgmma, Tma or Tcgen05.",
        )
    if isinstance(producer, Tma) and producer.bytes == 0:
        raise cl.TypeCheckingError("a Tma producer needs the tiles of one stage", "Write Tma(a_map, b_map).")
    if _is_paired(consumer) and isinstance(producer, CpAsync):
        raise cl.TypeCheckingError(
            "cp.async cannot complete on another block's mbarrier", "Produce with Tma."
        )
    if _multicast(consumer) is not False:
        raise cl.TypeCheckingError("only a producer can multicast")
    full, empty = (getattr(agent, "count", 1) for agent in (producer, consumer))
    peers = peer_masks(_multicast(producer))[0]
    if _is_paired(consumer):
        pairs = len({rank // 2 for rank in range(peers.bit_length()) if peers >> rank & 1})
        return full * (2 if isinstance(producer, Threads | Warps) else 1), pairs
    return full, empty * (2 if _is_paired(producer) else peers.bit_count())


def create(
    stages: int,
    producer: Producer,
    consumer: Consumer,
    *,
    full_count: int | None = None,
    empty_count: int | None = None,
    synchronize: bool = True,
) -> Pipeline:
    """Allocate and initialise the barriers of a ring. Every thread of the block makes this call.

    The arrival counts follow from `producer` and `consumer`, unless they are given. To set up several
    pipelines with one barrier, pass `synchronize=False` and call `sync` after the last.
    """
    cl.static_assert(type(stages) is int and stages > 0, "stages must be a positive compile-time int")
    counts = _arrival_counts(producer, consumer)
    full = cl.shared_array(stages, cl.mbarrier)
    empty = cl.shared_array(stages, cl.mbarrier)
    if cl.linear_thread_index() == 0:
        for index in cl.static_iter(range(stages)):
            cl.mbarrier_initialize(full.pointer(index), counts[0] if full_count is None else full_count)
            cl.mbarrier_initialize(empty.pointer(index), counts[1] if empty_count is None else empty_count)
    if synchronize:
        sync()
    return Pipeline(stages, producer, consumer, full, empty)


def sync() -> None:
    """Make new mbarriers visible to the copy engine, to the block, and to its cluster if the kernel fixes one."""
    if cl.current_target().major >= 9:
        cl.fence("RELEASE", "CLUSTER", restriction=cl.FenceRestriction.mbarrier_initialize())
    if cluster_shape() == (1, 1, 1):
        cl.syncthreads()
    else:
        cl.barrier_arrive_cluster(memory_order="RELAXED")
        cl.syncthreads()  # the relaxed arrival orders nothing but the mbarriers
        cl.barrier_wait_cluster()
