"""Asynchronous copies: TMA, bulk copies, asynchronous stores and cluster launch control."""

from cudalang.sim.copies import bulk, launch_control, tensor  # noqa: F401  (they register their instructions)
from cudalang.sim.copies.descriptor import encode_tensor_map as encode_tensor_map
