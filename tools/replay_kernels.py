"""The half of replay.py that runs in a commit's own tree: it lists each launch's code, and runs none.

It uses as few inner names as it can, so that it works with other commits than its own.
"""

import contextlib
import hashlib
import inspect
import itertools
import runpy
import sys
import warnings
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
from ml_dtypes import bfloat16, float8_e4m3fn

import cudalang as cl

PEERS = ("triton", "triton.language", "triton.testing", "numba", "cupy", "peers")
zeros = partial(np.zeros, dtype=np.float32)
halves = partial(np.zeros, dtype=bfloat16)
ROW, MATRIX, FLAGS = zeros(1024), zeros((256, 256)), np.zeros((1, 1), np.int32)

# For the scripts that launch only on a GPU or through torch: each kernel with sample arguments.
SAMPLES: dict[str, list[tuple[Any, ...]]] = {
    "benchmarks/simt_kernels.py": [
        ("saxpy", 2.0, ROW, ROW),
        ("reduction", ROW, ROW),
        ("transpose", MATRIX, MATRIX),
        ("histogram", np.zeros(1024, np.uint8), np.zeros(256, np.int32)),
        ("n_body", MATRIX, MATRIX),
        ("matmul", MATRIX, MATRIX, MATRIX),
    ],
    "benchmarks/launch.py": [
        ("add", ROW, ROW, ROW, 32),
        ("add_many", *[ROW] * 16),
        ("prefetch_maps", MATRIX, MATRIX, MATRIX),
    ],
    "benchmarks/simulator.py": [("add", ROW, ROW, ROW), ("reduce", ROW, ROW), ("matmul", *[MATRIX] * 3)],
    "benchmarks/tuning.py": [("transpose", MATRIX, MATRIX, 32, 8, 1)],
    "benchmarks/compile_time.py": [("scaled_sum", ROW, ROW, ROW, 32, 2), ("unrolled", ROW, 100)],
    "examples/train_transformer.py": [("rms_norm_gradients", MATRIX, MATRIX, ROW, 1e-6, MATRIX, MATRIX)],
    "examples/all_reduce.py": [
        ("product_and_all_reduce", *[halves((1, 64, 64))] * 3, (zeros((2, 1, 64, 64)),), (FLAGS,), 0, 1)
    ],
    "examples/tiles/matmul.py": [("matmul", *[halves((512, 512))] * 3, 256, 4, each) for each in (None, 2)],
    "examples/tiles/attention.py": [("attention", *[halves((2, 256, 128))] * 4, 128, False)],
}
REFUSALS = cl.UnsupportedFeatureError, cl.InvalidValueError
DECODER = "examples/llama/decoder.py"  # which has no main
NEVER_RUN = ("benchmarks/", "examples/train_transformer.py", "examples/all_reduce.py")


def add_bias(value: Any, row: Any, column: Any, bias: Any) -> Any:
    return value + bias[column]


def call_matmul() -> None:
    for m, n, k in ((128, 128, 64), (37, 259, 33), (2048, 2048, 512), (4096, 11008, 512), (8, 8, 0)):
        cl.kernels.matmul(halves((m, k)), halves((k, n)))
        cl.kernels.matmul(halves((k, m)).T, halves((n, k)).T)
    for m, n, k in ((5, 4096, 4096), (200, 4096, 4096), (40, 64, 32768)):
        cl.kernels.matmul(halves((m, k)), halves((n, k)).T)
    a = np.zeros((1024, 1024), np.float16)
    cl.kernels.matmul(a, a, epilogue=add_bias, epilogue_args=(ROW,), out=zeros(a.shape))
    for size in (256, 4096):
        eight_bits = np.zeros((size, 512), float8_e4m3fn)
        cl.kernels.matmul(eight_bits, eight_bits.T)


def call_attention() -> None:
    for dim, causal in itertools.product((64, 128), (False, True)):
        keys = halves((2, 8, 3000, dim))
        cl.kernels.attention(halves((2, 16, 3000, dim)), keys, keys, causal=causal)
        cl.kernels.attention(halves((2, 16, 1, dim)), keys, keys, causal=causal)
    strided = np.zeros((1, 1, 64, 128), np.float16)[..., ::2]
    cl.kernels.attention(strided, strided, strided)


def call_rows() -> None:
    for width, make in itertools.product((7, 1024, 3000, 16384, 50257, 1 << 20), (zeros, halves)):
        cl.kernels.softmax(make((5, width)))
        cl.kernels.rms_norm(make((5, width)), make(width))


def call_decoder() -> None:
    names, cache = runpy.run_path(DECODER), halves((1, 2, 1, 8, 64))
    weights = (
        halves((8, 64)),
        *[halves((1, 8, 1, 8192)) for _ in range(5)],
        zeros((3, 1024)),
        zeros((8, 32, 2)),
    )
    vectors = zeros(1024), zeros(64), zeros((1, 4, 68)), zeros(1024), zeros(8)
    shape, counters = (
        names["Shape"](8, 64, 32, 1, 1, 64, 1e-5),
        (np.zeros(9, np.int64), np.zeros(8, np.int32)),
    )
    for step in ("step_in_one_kernel", "step_in_many_kernels"):
        names[step](names["Model"](shape, *weights, cache, *vectors, *counters), 0, None)


class Recorder:
    """Compiles each kernel as for a GPU, though it is launched on the simulator, and writes its listing."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._counts, self._listed = folder, Counter[str](), set[str]()
        self._specialization = cl.Kernel.specialization
        self.program, self.seen = "", set[object]()

    def compile(self, kernel: Any, request: Any) -> Any:
        self.seen.add(function := inspect.unwrap(kernel))
        try:
            code = self._specialization(kernel, request._replace(simulated=False))
        except REFUSALS as error:
            self._write(function.__name__, f"refused: {error.message}\n")
            raise
        self._write(function.__name__, f"{code.ptx}\n// cubin {hashlib.sha256(code.cubin).hexdigest()}\n")
        return code

    def _write(self, kernel: str, text: str) -> None:
        name = f"{self.program} {kernel}".replace("/", ".")
        if name + text not in self._listed:
            self._listed.add(name + text)
            self._counts[name] += 1
            (self._folder / f"{name} {self._counts[name]}").write_text(text)


def run_script(path: str, recorder: Recorder) -> None:
    sys.path[0] = str(Path(path).parent)
    names = runpy.run_path(path)
    for name, *arguments in SAMPLES.get(path, ()):
        with contextlib.suppress(*REFUSALS, cl.LaunchError):  # the last comes after the kernel is compiled
            cl.launch(None, 1, 1, names[name], arguments)
    if not path.startswith(NEVER_RUN):
        names["main"]()
    for function in (inspect.unwrap(each) for each in names.values() if isinstance(each, cl.Kernel)):
        if function.__code__.co_filename == path and function not in recorder.seen:
            sys.exit(f"{path} does not launch {function.__name__}. Add it to SAMPLES in {__file__}.")


def main(only: str) -> None:
    (folder := Path("listings")).mkdir()
    recorder = Recorder(folder)
    scripts = [
        str(path)
        for path in Path().glob("*/**/*.py")
        if path.parts[0] != "src" and (str(path) in SAMPLES or b"@cl.kernel" in path.read_bytes())
    ]
    programs: dict[str, Callable[[], None]] = {
        "kernels.matmul": call_matmul,
        "kernels.attention": call_attention,
        "kernels.rows": call_rows,
        **{
            path: call_decoder if path == DECODER else partial(run_script, path, recorder)
            for path in sorted(scripts)
        },
    }
    warnings.simplefilter("ignore")
    sys.modules.update(dict.fromkeys(PEERS, mock.MagicMock(__spec__=mock.Mock(), ndarray=())))
    np.testing = cl.Simulator.run = mock.Mock(unsafe=True)
    cl.Kernel.specialization = lambda kernel, request: recorder.compile(kernel, request)
    cl.autotune = lambda *_, **__: lambda kernel: kernel
    for recorder.program, program in programs.items():
        if only in recorder.program:
            # A script may need another target or more shared memory, or expect a launch to fail.
            with contextlib.suppress(*REFUSALS, cl.LaunchError, AssertionError):
                program()


if __name__ == "__main__":
    main(*sys.argv[1:])
