"""Runs the examples and the kernel library under compute-sanitizer. It needs a Hopper GPU."""

import itertools
import os
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import ml_dtypes
import numpy as np

import cudalang as cl
from cudalang.kernels.attention.host import attention_gradients
from cudalang.kernels.grouped.host import gathered_rows, grouped_outer, summed_rows
from cudalang.kernels.matmul import mma
from cudalang.kernels.matmul.column_sums import column_sums
from cudalang.kernels.rows.cross_entropy import cross_entropy_gradient, losses_and_records
from cudalang.kernels.rows.host import norm_gradients, softmax_gradient
from cudalang.kernels.rows.rope import rope_gradient
from cudalang.kernels.rows.swiglu import swiglu_gradients
from cudalang.kernels.scaled.host import scale_gradients

ROOT = Path(__file__).parents[1]
TOOLS = ("memcheck", "racecheck")
LEFT_OUT = ("explain_a_hang.py", "model.py", "decoder.py")  # for the simulator alone, or only imported
OPTIONS = {"train.py": ["--unchecked"]}  # cuBLAS fails under racecheck
# Only our kernels. Once torch has started CUDA, it also reports cuda-bindings' search for newer functions.
BESIDE_TORCH = [
    "--kernel-name-exclude",
    "regex=^(_Z|nvjet|sm[0-9]+_|triton_|cudnn|fmha)",
    "--report-api-errors",
    "no",
]


def random(*shape: int, dtype: type = ml_dtypes.bfloat16) -> np.ndarray:
    return np.random.default_rng(0).standard_normal(shape).astype(dtype)


def matmul() -> None:
    for m, n, k in ((128, 128, 64), (300, 520, 200), (37, 259, 33), (2048, 2048, 128)):
        cl.kernels.matmul(random(m, k), random(k, n))
        cl.kernels.matmul(random(k, m).T, random(n, k).T)
    eight_bits = random(256, 128, dtype=ml_dtypes.float8_e4m3fn)
    cl.kernels.matmul(eight_bits, eight_bits.T)
    cl.kernels.matmul(random(2, 1, 130, 72), random(3, 72, 136))
    cl.kernels.matmul(random(2, 37, 33, dtype=np.int8), random(2, 33, 59, dtype=np.int8))
    cl.kernels.linear(random(2, 150, 72), random(136, 72), bias := random(136))
    column_sums(random(700, 136), bias)


def split_matmul() -> None:
    for m, n, k in ((3, 1100, 2056), (90, 3001, 1024), (203, 4100, 520), (40, 30, 20_000), (16, 20_000, 256)):
        cl.kernels.matmul(random(m, k), random(n, k).T)
    cl.kernels.matmul(random(9000, 72).T, random(9000, 136))


def scaled_matmul() -> None:
    for m, n, k in ((37, 259, 133), (3072, 1024, 256)):
        a, b = (random(rows, k, dtype=ml_dtypes.float8_e4m3fn) for rows in (m, n))
        shapes = (m, cl.cdiv(k, 128)), (cl.cdiv(k, 128), cl.cdiv(n, 128))
        operands = a, b.T, *(random(*shape, dtype=np.float32) for shape in shapes)
        scale_gradients(*operands, cl.kernels.scaled_matmul(*operands))


def grouped_matmul() -> None:
    ends, rows = np.array([0, 3, 290, 297], np.int32), np.arange(300) // 2 - 1
    for n, k in ((59, 33), (4096, 200)):
        a, b = random(300, k), random(4, k, n)
        cl.kernels.grouped_matmul(a, b, ends, rows=rows)
        grouped_outer(gathered_rows(a, rows), cl.kernels.grouped_matmul(a, b, ends), ends)
        summed_rows(a, rows, a), summed_rows(a, rows // 20, a)


def matmul_before_hopper() -> None:
    multiply = cl.host_entry(mma.launch)
    for (m, n, k), k_major in itertools.product(
        ((128, 128, 64), (296, 520, 200), (24, 136, 1104)), (False, True)
    ):
        a, b = (random(m, k), random(n, k).T) if k_major else (random(k, m).T, random(k, n))
        multiply(None, a, b, random(m, n), (k_major, k_major), None, ())


def attention() -> None:
    for dim, causal in itertools.product((64, 128), (False, True)):
        keys = random(1, 2, 333, dim)
        cl.kernels.attention(random(1, 4, 333, dim), keys, keys, causal=causal)
    for dim, starts in itertools.product((40, 128, 256), (None, np.array([0, 7, 333], np.int32))):
        q = random(1, 2, 333, dim) if starts is None else random(333, 2, dim)
        attend = (
            cl.kernels.attention if starts is None else partial(cl.kernels.packed_attention, starts=starts)
        )
        out, lse = attend(q, q, q, window=(150, 0), return_lse=True)
        attention_gradients((q, q, q, out, q), (lse, None), starts, False, None, (150, 0), None, (), False)


def attention_backward() -> None:
    for (dim, heads), causal in itertools.product(((64, 2), (128, 46)), (False, True)):
        out, lse = cl.kernels.attention(q := random(1, heads, 333, dim), q, q, causal, return_lse=True)
        attention_gradients((q, q, q, out, q), (lse, None), None, causal, None, None, None, (), False)
    scoring = False, None, None, lambda score, *places: score - 1e9, ()
    out, lse = cl.kernels.attention(q := random(1, 2, 90, 64), q, q, score_mod=scoring[3], return_lse=True)
    attention_gradients((q, q, q, out, q), (lse, None), None, *scoring, True)


def decoding() -> None:
    for batch, dim in ((1, 64), (40, 128), (3, 200)):
        keys = random(batch, 2, 1500, dim)
        cl.kernels.attention(random(batch, 6, 2, dim), keys, keys)
        pages = random(batch * 50, 23, 2, dim)
        table = np.arange(len(pages), dtype=np.int32).reshape(batch, 50)
        cl.kernels.paged_attention(random(batch, 6, dim), pages, pages, table, (table[:, 7] * 97) % 1150)


def rows() -> None:
    for width, dtype in itertools.product((7, 1024, 3000, 16384, 50257, 131072), (np.float32, np.float16)):
        cl.kernels.softmax(x := random(5, width, dtype=dtype))
        cl.kernels.rms_norm(x, random(width, dtype=dtype), 1e-5)
        cl.kernels.layer_norm(x, x[0], x[0])
        loss, records = losses_and_records(x, np.array([0, width - 1, -100, 3, 5]), -100, "mean")
        cross_entropy_gradient(loss, x, records)
        swiglu_gradients(cl.kernels.swiglu(x, x), x, x)
    # Enough rows that each team reuses its stages.
    for height, width in ((9000, 7), (7000, 1024), (1700, 3001), (400, 16384), (5, 50257)):
        x, weight = random(height, width), random(width)
        softmax_gradient(x, x, -1)
        norm_gradients(x, x, weight, None, 1e-5, False, True)
        norm_gradients(x, x, weight, weight, 1e-5, True, True)
    for dim in (6, 128):
        x, table = random(2, 33, 3, dim).transpose(0, 2, 1, 3), random(33, dim)
        rope_gradient(cl.kernels.rope(x, table, table), table, table)


LIBRARY = {
    function.__name__: function
    for function in (
        rows,
        attention,
        attention_backward,
        decoding,
        matmul,
        split_matmul,
        matmul_before_hopper,
        scaled_matmul,
        grouped_matmul,
    )
}


def is_clean(tool: str, arguments: list[str]) -> bool:
    name = " ".join(Path(each).name for each in arguments)
    uses_torch = "\nimport torch" in Path(arguments[0]).read_text()
    options = ["--tool", tool, "--error-exitcode", "1", *BESIDE_TORCH * uses_torch]
    done = subprocess.run(
        ["compute-sanitizer", *options, sys.executable, *arguments], capture_output=True, text=True
    )
    details = f"\n{done.stdout[:3000]}{done.stderr[-1000:]}" * bool(done.returncode)
    print(f"{tool} {name}: {done.stdout.splitlines()[-1].strip('= ')}{details}", flush=True)
    return not done.returncode


def main() -> None:
    if sys.argv[1:]:
        warnings.simplefilter("ignore", cl.CudaLangWarning)  # about copying NumPy's arrays
        LIBRARY[sys.argv[1]]()
        return
    examples = [
        [str(path), *OPTIONS.get(path.name, ())]
        for path in sorted(ROOT.glob("examples/**/*.py"))
        if path.name not in LEFT_OUT
    ]
    programs = [[__file__, name] for name in LIBRARY] + examples[::-1]
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        results = list(pool.map(lambda run: is_clean(*run[::-1]), itertools.product(programs, TOOLS)))
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
