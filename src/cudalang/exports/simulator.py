"""Public names: the simulator."""

from cudalang.sim import Simulator

__all__ = ["Simulator"]
