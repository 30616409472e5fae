"""Public names: clusters and bulk copies."""

from cudalang.ops.cluster import (
    CTAGroup,
    barrier_arrive_cluster,
    barrier_arrive_cluster_aligned,
    barrier_sync_cluster,
    barrier_sync_cluster_aligned,
    barrier_wait_cluster,
    barrier_wait_cluster_aligned,
    block_rank_in_cluster,
    map_shared_to_cluster,
    map_shared_to_leader_block,
    shared_cluster_leader_bit_mask,
)

__all__ = [
    "CTAGroup",
    "barrier_arrive_cluster",
    "barrier_arrive_cluster_aligned",
    "barrier_sync_cluster",
    "barrier_sync_cluster_aligned",
    "barrier_wait_cluster",
    "barrier_wait_cluster_aligned",
    "block_rank_in_cluster",
    "map_shared_to_cluster",
    "map_shared_to_leader_block",
    "shared_cluster_leader_bit_mask",
]
