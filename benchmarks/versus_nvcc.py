"""Times ordinary kernels beside the same ones built by nvcc, and the TMA example beside a plain copy.

Needs a GPU, torch and nvcc: python benchmarks/versus_nvcc.py
"""

import ctypes
import runpy
import statistics
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import simt_kernels as kernels
import torch
from cuda.bindings import driver as cuda
from simt_kernels import BINS, ROWS_PER_PASS, THREADS, TILE
from timing import relative_error, time_interleaved

import cudalang as cl
from cudalang.driver import check

HERE = Path(__file__).parent


class Case(NamedTuple):
    kernel: cl.Kernel
    size: str
    grid: tuple[int, int]
    block: tuple[int, int]
    arguments: tuple  # the last is the output, which starts as zeros
    sizes: tuple[int, ...]  # that the C++ version takes besides
    reference: torch.Tensor


def gravity(bodies: torch.Tensor) -> torch.Tensor:
    positions, masses = bodies[:, :3].double(), bodies[:, 3].double()
    pulls = []
    for chunk in positions.split(1024):
        apart = positions[None] - chunk[:, None]
        pulls.append((apart * (masses * (apart.square().sum(2) + 0.01) ** -1.5)[..., None]).sum(1))
    return torch.nn.functional.pad(torch.cat(pulls), (0, 1))


def cases() -> Iterator[Case]:
    resident = (cl.device_properties().multiprocessor_count * 8, 1)
    n = 1 << 27
    x = torch.rand(n)
    yield Case(kernels.saxpy, "2^27", (n // THREADS, 1), (THREADS, 1), (2.0, x, torch.zeros(n)), (n,), 2 * x)
    yield Case(kernels.reduction, "2^27", resident, (THREADS, 1), (x, torch.zeros(1)), (n,), x.double().sum())
    square = torch.rand(8192, 8192)
    arguments = (square, torch.zeros_like(square))
    yield Case(
        kernels.transpose, "8192²", (256, 256), (TILE, ROWS_PER_PASS), arguments, (8192, 8192), square.T
    )
    data = torch.randint(0, BINS, (2 * n,), dtype=torch.uint8)
    arguments = (data, torch.zeros(BINS, dtype=torch.int32))
    yield Case(kernels.histogram, "2^28", resident, (BINS, 1), arguments, (2 * n,), data.bincount())
    bodies = torch.rand(65536, 4)
    arguments = (bodies, torch.zeros_like(bodies))
    yield Case(kernels.n_body, "65,536", (256, 1), (THREADS, 1), arguments, (65536,), gravity(bodies))
    a, b = torch.randn(2048, 2048), torch.randn(2048, 2048)
    arguments = (a, b, torch.zeros_like(a))
    yield Case(
        kernels.matmul, "2048³", (64, 64), (TILE, TILE), arguments, (2048, 2048), a.double() @ b.double()
    )


def build_with_nvcc() -> object:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        arch = "-arch=sm_{}{}".format(*cl.get_compute_capability())
        subprocess.run(
            ["nvcc", "-O3", "-cubin", arch, "-o", cubin.name, HERE / "simt_kernels.cu"], check=True
        )
        return check(cuda.cuModuleLoadData(Path(cubin.name).read_bytes()))


def nvcc_launcher(module: object, case: Case) -> Callable[[], object]:
    function = check(cuda.cuModuleGetFunction(module, case.kernel.__name__.encode()))
    given = (*case.arguments, *case.sizes)
    values = tuple(item.data_ptr() if torch.is_tensor(item) else item for item in given)
    types = tuple(
        {int: ctypes.c_int, float: ctypes.c_float}.get(type(item), ctypes.c_void_p) for item in given
    )

    def launch() -> None:
        stream = torch.cuda.current_stream().cuda_stream
        check(cuda.cuLaunchKernel(function, *case.grid, 1, *case.block, 1, 0, stream, (values, types), 0))

    return launch


def compare_with_nvcc() -> None:
    module, ratios = build_with_nvcc(), []
    print(f"{'kernel':<12}{'size':>8}{'cudalang µs':>14}{'nvcc µs':>10}{'ratio':>8}")
    for case in cases():
        variants = {
            "ours": lambda case=case: cl.launch(None, case.grid, case.block, case.kernel, case.arguments),
            "nvcc": nvcc_launcher(module, case),
        }
        for name, launch in variants.items():
            case.arguments[-1].zero_()
            launch()
            error = relative_error(case.arguments[-1], case.reference)
            assert error < 1e-4, f"{case.kernel.__name__} ({name}) is off by {error}"
        ours, theirs = time_interleaved(variants).values()
        ratios.append(ours / theirs)
        times = f"{ours * 1e6:>14.1f}{theirs * 1e6:>10.1f}"
        print(f"{case.kernel.__name__:<12}{case.size:>8}{times}{ratios[-1]:>8.3f}")
    print(f"geometric mean {statistics.geometric_mean(ratios):.3f}, worst {max(ratios):.3f}")


def compare_tma_copy() -> None:
    tma_copy = runpy.run_path(str(HERE.parent / "examples" / "tma_copy.py"))["tma_copy"]
    source, out = torch.rand(16384, 16384), torch.zeros(16384, 16384)
    blocks = source.numel() // (16 * 256) // 4  # four tiles for each
    variants = {
        "TMA": lambda: cl.launch(None, blocks, None, tma_copy, (source, out, 16, 256, 4)),
        "copy": lambda: out.copy_(source),
    }
    variants["TMA"]()
    assert torch.equal(out, source)
    ours, theirs = (
        2 * source.nbytes / time / 1e9 for time in time_interleaved(variants, eager=["copy"]).values()
    )
    print(f"TMA copy of 1 GiB: {ours:,.0f} GB/s; plain copy: {theirs:,.0f} GB/s; {ours / theirs:.1%}")


if __name__ == "__main__":
    torch.set_default_device("cuda")
    torch.zeros(1)  # makes the context current
    print(cl.device_properties().name)
    compare_with_nvcc()
    if cl.get_compute_capability() >= (9, 0):
        compare_tma_copy()
