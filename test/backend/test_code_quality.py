"""Properties of the PTX that speed depends on, through both of libNVVM's readers."""

import re

import pytest

import cudalang as cl
from support import compile_for, zeros

pytestmark = pytest.mark.parametrize("arch", ["sm_90a", "sm_100a"])
ROW, MATRIX = zeros(64, cl.float32), zeros((64, 64), cl.float32)


def mnemonics(result):
    return re.findall(r"^\s+(?:@!?%p\d+ )?([a-z][\w.:]+)", result.ptx, re.MULTILINE)


def test_parameters_are_global_memory_with_narrow_indices(arch):
    def kernel(x, out):
        i, j = cl.thread_index(0), cl.block_index(0)
        out[i, j] = x[j, i]
        cl.atomic_add(out.pointer(), 1.0)

    used = mnemonics(compile_for(arch, kernel, MATRIX, MATRIX))
    assert all(
        ".global" in name or ".param" in name for name in used if name.startswith(("ld", "st", "atom"))
    )
    assert not any(re.match(r"(mul|mad)\.lo\.[su]64", name) for name in used)


@pytest.mark.parametrize("dtype", [cl.int8, cl.bfloat16, cl.float32])
def test_known_alignment_gives_16_byte_accesses(arch, dtype):
    count = 16 // dtype.itemsize

    def kernel(x, out):
        at = (cl.block_index(0), cl.thread_index(0) * count)
        out.pointer(at).store(x.pointer(at).load(count=count))

    matrix = zeros((64, 64), dtype)
    used = mnemonics(compile_for(arch, kernel, matrix, matrix))
    accesses = [name for name in used if re.match(r"(ld|st)\.global", name)]
    assert len(accesses) == 2
    assert all(re.search(r"v4\.[bfu]32|v2\.[bu]64", name) for name in accesses)
    assert not any(name.startswith("prmt") for name in used)


def test_no_sign_fix_ups_for_values_that_cannot_be_negative(arch):
    def kernel(out):
        for i in range(cl.thread_index(0), out.shape[0], 128):
            out[i // out.shape[1], i % 3] = cl.block_index(0) % out.shape[1]

    result = compile_for(arch, kernel, MATRIX)
    assert "div.u32" in mnemonics(result)
    assert not re.search(r"\b(sdiv|srem|ashr|xor)\b", result.nvvm)


def test_local_arrays_with_constant_indices_stay_in_registers(arch):
    def kernel(x):
        window = cl.local_array(8, cl.float32)
        for i in range(8):
            window[i] = x[i]
        for i in range(8):
            x[i] = window[7 - i] * window[i]

    assert ".local" not in compile_for(arch, kernel, ROW).ptx


def test_restrict_allows_non_coherent_loads(arch):
    def kernel(x, out):
        out[cl.thread_index(0)] = x[cl.thread_index(0)]

    assert "ld.global.nc" in compile_for(arch, kernel, ROW, ROW, restrict=True).ptx
    assert "ld.global.nc" not in compile_for(arch, kernel, ROW, ROW).ptx


def test_unrolling_can_be_chosen(arch):
    def kernel(x, unroll: cl.Constant[int]):
        for i in cl.range(64, unroll=unroll):
            x[i] = cl.float32(cl.clock())

    for unroll in (1, 4, 64):
        assert compile_for(arch, kernel, ROW, unroll).ptx.count("%clock") == unroll


def test_half_vectors_use_packed_instructions(arch):
    def kernel(x):
        v = x.pointer().load(count=8)
        x.pointer().store(cl.bfloat16(cl.float32(v * v) + 1))

    used = mnemonics(compile_for(arch, kernel, zeros(8, cl.bfloat16)))
    assert (used.count("mul.bf16x2"), used.count("cvt.rn.bf16x2.f32")) == (4, 4)


def test_tensor_maps_are_not_copied_to_local_memory(arch):
    def kernel(x):
        cl.prefetch_tensor_map(cl.tensor_map_tiled(x, (8, 8), order="F"))

    result = compile_for(arch, kernel, MATRIX)
    assert ".local" not in result.ptx
    assert re.search(r"\.param \.align 64 \.b8 \w+\[128\]", result.ptx)


def test_line_information_follows_inlining_and_changes_no_instruction(arch):
    def helper(x):
        x[1] = cl.exp(x[0])

    def kernel(x):
        helper(x)

    plain, with_lines = (compile_for(arch, kernel, ROW, debug_info=kind) for kind in ("none", "line"))
    inner, outer = helper.__code__.co_firstlineno + 1, kernel.__code__.co_firstlineno + 1
    assert re.search(rf"\.loc\s+1 {inner} \d+, function_name \S+ inlined_at 1 {outer} ", with_lines.ptx)
    assert mnemonics(plain) == mnemonics(with_lines)
