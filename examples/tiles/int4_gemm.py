"""Up to 16 rows of activations times 4-bit weights, which have a scale for each 128 inputs.

The weights are the left operand, so they are unpacked in the registers from which the tensor cores read them.
Blocks split the inputs as well as the outputs, to fill the GPU, and add their sums to `out`.
"""

import ml_dtypes
import numpy as np

import cudalang as cl
from cudalang import tile

TOKENS, OUTPUTS, GROUP = 16, 128, 128
WORDS = GROUP // 8


@cl.kernel(thread_count=128)
def int4_gemm(x, packed, scales, out):
    """`packed` is (groups, outputs, WORDS), so that a tile is contiguous. `scales` is (groups, outputs)."""
    top, part, parts = cl.block_index(0) * OUTPUTS, cl.block_index(1), cl.block_count(1)
    x_tile, packed_tile = tile.shared((TOKENS, GROUP), x.dtype), tile.shared((OUTPUTS, WORDS), cl.int32)
    words, scale_tile = tile.fragment((OUTPUTS, WORDS), cl.int32), tile.shared(OUTPUTS, scales.dtype)
    part_sums, sums = (
        tile.fragment((OUTPUTS, TOKENS), cl.float32),
        tile.fragment((OUTPUTS, TOKENS), cl.float32),
    )
    scale = tile.fragment(OUTPUTS, cl.float32)
    tile.clear(sums)
    for step in tile.pipelined(cl.cdiv(packed.shape[0] - part, parts), stages=3):
        group = step * parts + part
        tile.copy(packed, packed_tile, origin=(group, top, 0))
        tile.copy(scales, scale_tile, origin=(group, top))
        tile.copy(x, x_tile, origin=(0, group * GROUP))
        tile.copy(packed_tile, words)
        tile.copy(scale_tile, scale)
        tile.gemm(tile.unpack(words, 4, x.dtype, interleaved=True), x_tile.T, part_sums, clear_accum=True)
        sums += part_sums * scale[:, None]
    if cl.current_target().major >= 9:
        cl.grid_dependency_control_wait()  # until `out` is clear
    tile.copy(sums.T, out, origin=(0, top), reduce="add")


@cl.kernel(thread_count=128)
def clear(out):
    if cl.current_target().major >= 9:
        cl.grid_dependency_control_launch_dependents()
    zeros = tile.fragment((TOKENS, 4 * OUTPUTS), out.dtype)
    tile.clear(zeros)
    tile.copy(zeros, out, origin=(0, cl.block_index(0) * 4 * OUTPUTS))


@cl.host_entry
def product(x, packed, scales):
    assert len(x) <= TOKENS
    out, tiles = cl.empty_like(x, (len(x), scales.shape[1]), cl.float32), cl.cdiv(scales.shape[1], OUTPUTS)
    parts = max(4 * cl.device_properties().multiprocessor_count // tiles, 1)  # an SM holds four blocks
    overlaps = cl.get_compute_capability() >= (9, 0)
    cl.launch(None, cl.cdiv(tiles, 4), None, clear, (out,))
    cl.launch(
        None,
        (tiles, parts),
        None,
        int4_gemm,
        (x, packed, scales, out),
        programmatic_dependent_launch=overlaps,
    )
    return out


def pack(integers):
    """Pack NumPy's or torch's `int8` along the last axis, in the order that `interleaved` reads."""
    fields = integers.reshape(-1, 4, 4, 2).swapaxes(1, 2).swapaxes(2, 3).reshape(*integers.shape[:-1], -1)
    return fields[..., ::2] & 15 | fields[..., 1::2] << 4


def main() -> None:
    random, (tokens, inputs, outputs) = np.random.default_rng(0), (13, 640, 200)
    x = random.normal(size=(tokens, inputs)).astype(ml_dtypes.bfloat16)
    integers = random.integers(-8, 8, (inputs // GROUP, outputs, GROUP), np.int8)
    scales = random.random((inputs // GROUP, outputs)).astype(x.dtype)
    packed = pack(integers).view(np.int32)
    out = product(x, packed, scales)
    weights = np.hstack(integers * scales[..., None].astype(float))
    np.testing.assert_allclose(out, x.astype(float) @ weights.T, atol=1e-3)
    print("the product is right")


if __name__ == "__main__":
    main()
