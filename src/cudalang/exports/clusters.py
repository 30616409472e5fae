"""Public names: clusters and bulk copies."""

from cudalang.lib.grid import grid_sync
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
from cudalang.ops.copy_bulk import (
    BulkReduction,
    copy_async_bulk_global_to_shared,
    copy_async_bulk_shared_to_cluster,
    copy_async_bulk_shared_to_global,
)
from cudalang.ops.launch_control import (
    cluster_launch_control_get_first_block_index,
    cluster_launch_control_is_canceled,
    cluster_launch_control_try_cancel,
)
from cudalang.ops.store_async import store_async_cluster, store_async_global
from cudalang.ops.tensor_map import tensor_map_im2col

__all__ = [
    "BulkReduction",
    "CTAGroup",
    "barrier_arrive_cluster",
    "barrier_arrive_cluster_aligned",
    "barrier_sync_cluster",
    "barrier_sync_cluster_aligned",
    "barrier_wait_cluster",
    "barrier_wait_cluster_aligned",
    "block_rank_in_cluster",
    "cluster_launch_control_get_first_block_index",
    "cluster_launch_control_is_canceled",
    "cluster_launch_control_try_cancel",
    "copy_async_bulk_global_to_shared",
    "copy_async_bulk_shared_to_cluster",
    "copy_async_bulk_shared_to_global",
    "grid_sync",
    "map_shared_to_cluster",
    "map_shared_to_leader_block",
    "shared_cluster_leader_bit_mask",
    "store_async_cluster",
    "store_async_global",
    "tensor_map_im2col",
]
