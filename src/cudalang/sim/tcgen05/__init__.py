"""Blackwell's tensor memory and the tcgen05 instructions that use it."""

from cudalang.sim.tcgen05 import allocation, completion, mma, transfers

__all__ = ["allocation", "completion", "mma", "transfers"]
