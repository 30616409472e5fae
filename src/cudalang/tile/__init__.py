"""Lets a block work on whole tiles inside an ordinary kernel, mixed freely with per-thread code."""

from cudalang.layouts.fragments import Layout
from cudalang.tile.allocation import barriers, fragment, shared, team, tensor_memory
from cudalang.tile.loops import parallel, pipelined
from cudalang.tile.operations.copies import copy
from cudalang.tile.operations.elements import arange, clear, fill, print_layout
from cudalang.tile.operations.products import Pending, gemm, tcgen05_gemm, wait
from cudalang.tile.operations.reductions import reduce, scan
from cudalang.tile.operations.selection import argmax, argmin, topk
from cudalang.tile.operations.softmax import softmax_step
from cudalang.tile.operations.unpacking import unpack
from cudalang.tile.shared_tiles import SharedTile
from cudalang.tile.values import Barrier, Fragment, TensorTile

__all__ = [
    "Barrier",
    "Fragment",
    "Layout",
    "Pending",
    "SharedTile",
    "TensorTile",
    "arange",
    "argmax",
    "argmin",
    "barriers",
    "clear",
    "copy",
    "fill",
    "fragment",
    "gemm",
    "parallel",
    "pipelined",
    "print_layout",
    "reduce",
    "scan",
    "shared",
    "softmax_step",
    "tcgen05_gemm",
    "team",
    "tensor_memory",
    "topk",
    "unpack",
    "wait",
]
