"""Kernels as Python objects, and launching them on a GPU or on the simulator."""
