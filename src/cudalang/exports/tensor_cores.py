"""Public names: the tensor cores up to Hopper."""

from cudalang.ops.tensor_cores.descriptor import WgmmaSharedMemoryDescriptor
from cudalang.ops.tensor_cores.warp_matrix import (
    MatrixLoadShape,
    MatrixLoadSourceFormat,
    MatrixStoreShape,
    load_matrix,
    mma_coordinates,
    mma_sync,
    store_matrix,
)
from cudalang.ops.tensor_cores.wgmma import (
    WgmmaAccumulator,
    wgmma,
    wgmma_accumulator,
    wgmma_commit_group,
    wgmma_coordinates,
    wgmma_fence,
    wgmma_wait_group,
)

__all__ = [
    "MatrixLoadShape",
    "MatrixLoadSourceFormat",
    "MatrixStoreShape",
    "WgmmaAccumulator",
    "WgmmaSharedMemoryDescriptor",
    "load_matrix",
    "mma_coordinates",
    "mma_sync",
    "store_matrix",
    "wgmma",
    "wgmma_accumulator",
    "wgmma_commit_group",
    "wgmma_coordinates",
    "wgmma_fence",
    "wgmma_wait_group",
]
