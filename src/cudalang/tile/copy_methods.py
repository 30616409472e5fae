"""Chooses how a tile is copied between an array and shared memory."""

from __future__ import annotations

import math

import cudalang as cl
from cudalang.ir.context import current
from cudalang.isa.gates import SM80, SM90
from cudalang.ops.arguments import constant_of
from cudalang.ops.emit import known_space
from cudalang.ops.host_expression import host_expression
from cudalang.tile import steps
from cudalang.tile.device.memory import CHUNK, MAX_BOX, TMA_ALIGNMENT, Panels, Window
from cudalang.tile.values import SharedTile

_MAX_TMA_RANK = 5


def _against_cp_async(window: Window, tile: SharedTile, least: int = 4) -> str | None:
    if window.dtype is not tile.dtype:
        return f"it cannot convert between {window.dtype} and {tile.dtype}"
    if known_space(window.array.address) is not cl.MemorySpace.GLOBAL:
        return "the array is not a parameter of the kernel"
    if math.gcd(window.aligned_run(), Panels.of(tile.buffer).width) * tile.dtype.itemsize < least:
        return f"the tile's rows are not known to be contiguous and to start at multiples of {least} bytes"
    return None


def _is_reversed(array: cl.Array) -> bool:
    if array.selection is None:
        return False
    parent, parts = array.selection
    given = [part.step for part in parts if isinstance(part, slice) and part.step is not None]
    return any((constant_of(step) or 0) < 0 for step in given) or _is_reversed(parent)


def _against_tma(window: Window, tile: SharedTile) -> str | None:
    panels, array = Panels.of(tile.buffer), window.array
    if problem := _against_cp_async(window, tile, CHUNK):
        return problem
    if array.ndim > _MAX_TMA_RANK:
        return f"the array has more than {_MAX_TMA_RANK} axes"
    if _is_reversed(array):
        return "its strides must not be negative"
    is_split = panels.box_rows < panels.rows or panels.width < panels.columns
    if panels.width > MAX_BOX or (is_split and panels.box_rows * panels.span % TMA_ALIGNMENT):
        return f"a tile of {tile.shape} cannot be cut into boxes of up to {MAX_BOX} elements a side"
    try:
        for value in (array.address, *array.extents, *array.steps):
            host_expression(value, "the array")
    except cl.TypeCheckingError:
        return "the view of the array is not known at launch"
    return None


def choose_method(step: steps.Copy) -> str:
    """The one asked for, or else the fastest that the target and the alignment allow."""
    loads = isinstance(step.source, Window)
    window, tile = (step.source, step.destination) if loads else (step.destination, step.source)
    if not isinstance(window, Window) or not isinstance(tile, SharedTile):
        return "vector"
    ctx = current()
    objections = {
        "tma": _against_tma(window, tile),
        "cp_async": _against_cp_async(window, tile),
        "vector": None,
    }
    if step.method is not None:
        if objections[step.method]:
            hint = "Leave out method=, or pass an aligned array and an origin such as `64 * i`."
            raise cl.InvalidValueError(f"this copy cannot use {step.method}: {objections[step.method]}", hint)
        return step.method
    if ctx.supports(SM90) and objections["tma"] is None:
        return "tma"
    return "cp_async" if loads and ctx.supports(SM80) and objections["cp_async"] is None else "vector"
