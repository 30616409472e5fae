"""Runs a tile program as one sequential thread for each block, on NumPy. It imports nothing from cudalang.

Programs keep to small integers, which every type holds exactly, so a tile is int64 whatever its dtype.
"""

import ast
import contextlib
import itertools
from types import SimpleNamespace

import numpy as np

from random_kernels.tiles.arguments import DTYPES

_UNWRITTEN = 1 << 40
_REDUCTIONS = {"add": np.add, "max": np.maximum, "min": np.minimum, "bitwise_xor": np.bitwise_xor}


class Tile(np.ndarray):
    """Told from an argument by its class."""


def _new(shape, dtype, layout=None):
    return np.full(shape, _UNWRITTEN, np.int64).view(Tile)


def _parts_inside(array, origin, shape):
    """The elements of the array that the tile covers, and the index of the same ones in the tile."""
    if origin is None:
        assert all(size <= extent for size, extent in zip(array.shape, shape, strict=True))
        origin = (0,) * array.ndim
    extents = (1,) * (array.ndim - len(shape)) + shape
    part = array[tuple(slice(max(at, 0), max(at + n, 0)) for at, n in zip(origin, extents, strict=True))]
    firsts = [max(-at, 0) for at in origin]
    return part, tuple(slice(at, at + n) for at, n in zip(firsts, part.shape, strict=True))


def _copy_rows(source, destination, origin, rows, fill):
    (plane, top, left), loads = origin, isinstance(destination, Tile)
    for at, line in enumerate(destination if loads else source):
        place = plane, int(rows[top + at]) if 0 <= top + at < len(rows) else -1, left
        _copy(*((source, line) if loads else (line, destination)), place, fill=fill)


def _copy(source, destination, origin=None, method=None, rows=None, fill=0):
    if rows is not None:
        _copy_rows(source, destination, origin, rows, fill)
    elif not isinstance(source, Tile):
        part, inside = _parts_inside(source, origin, destination.shape)
        destination[...] = fill
        destination[(None,) * (source.ndim - destination.ndim)][inside] = part
    elif not isinstance(destination, Tile):
        part, inside = _parts_inside(destination, origin, source.shape)
        part[...] = source[(None,) * (destination.ndim - source.ndim)][inside]
    else:
        destination[...] = source


def _reduce(source, op="add", axis=None, keepdims=False):
    result = _REDUCTIONS[op].reduce(np.asarray(source), axis, keepdims=keepdims)
    return result.view(Tile) if result.ndim else int(result)


def _scan(source, op, axis, reverse, exclusive):
    flipped = np.flip(source, axis) if reverse else source
    result = _REDUCTIONS[op].accumulate(flipped, axis) - (
        flipped if exclusive else 0
    )  # only sums are exclusive
    return np.flip(result, axis) if reverse else result


def _topk(source, k):
    indices = np.argsort(-source, kind="stable")[:, :k]
    return np.take_along_axis(source, indices, 1), indices


def _unpack(words, bits, dtype, interleaved=False):
    """The words are `int32`."""
    fields, sign = words[..., None] >> np.arange(0, 32, bits), 1 << bits - 1
    if interleaved:  # by row, four words, word, half and field
        fields = fields.reshape(len(words), -1, 4, 2, 16 // bits).transpose(0, 1, 4, 2, 3)
    return ((fields + sign) % (2 * sign) - sign).reshape(len(words), -1)


def _softmax_step(scores, peak, total, *sums, scale, dtype):
    """For scores so far apart that the exponential of any difference is 0."""
    higher = np.maximum(peak, (scores * scale).max(1))
    weights, fading = (scores * scale == higher[:, None]).astype(np.int64), peak == higher
    peak[...], total[...] = higher, total * fading + weights.sum(1)
    for each in sums:
        each *= fading[:, None]
    return weights


def _gemm(a, b, c, transpose_a=False, transpose_b=False, clear_accum=False, wait=True):
    c[...] = (a.T if transpose_a else a) @ (b.T if transpose_b else b) + (0 if clear_accum else c)


_TILE = SimpleNamespace(
    fragment=_new,
    shared=_new,
    fill=Tile.fill,
    copy=_copy,
    reduce=_reduce,
    arange=lambda n: np.arange(n).view(Tile),
    scan=_scan,
    argmax=np.argmax,
    argmin=np.argmin,
    topk=_topk,
    unpack=_unpack,
    softmax_step=_softmax_step,
    gemm=_gemm,
    wait=lambda pending: None,
    parallel=lambda *shape: itertools.product(*map(range, shape)),
    pipelined=lambda n, **options: range(n),
    team=contextlib.nullcontext,
    Layout=lambda *digits: None,
)
_PIPELINE = SimpleNamespace(warp_roles=lambda *warps: [SimpleNamespace(active=True)] * len(warps))


def run(source, arguments, blocks):
    function = next(node for node in ast.parse(source).body if isinstance(node, ast.FunctionDef))
    function.decorator_list = []
    code = compile(ast.Module([function], []), "<model>", "exec")
    for block in range(blocks):
        cl = SimpleNamespace(
            **dict.fromkeys(DTYPES, np.int64),
            block_index=lambda axis, block=block: block,
            thread_index=lambda axis: 0,
            thread_count=lambda axis: 1,
            syncthreads=lambda: None,
            maximum=np.maximum,
            minimum=np.minimum,
            where=lambda *operands: np.where(*operands).view(Tile),
        )
        names = {"cl": cl, "tile": _TILE, "pipeline": _PIPELINE}
        exec(code, names)
        names["kernel"](*arguments)
