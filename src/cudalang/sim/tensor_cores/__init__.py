"""The tensor cores up to Hopper: matrix loads and stores, `mma` and `wgmma`."""

from cudalang.sim.tensor_cores import warp_matrix, wgmma

__all__ = ["warp_matrix", "wgmma"]
