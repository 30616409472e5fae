"""Runs a tile program both ways, and compares all the memory that it was given."""

import warnings
from unittest import mock

import numpy as np

import cudalang as cl
from cudalang.tile.analysis import lifetimes
from random_kernels.tiles import arguments, model
from random_kernels.tiles.fragments import FragmentWriter
from random_kernels.tiles.memory import MemoryWriter
from random_kernels.tiles.products import ProductWriter
from random_kernels.tiles.programs import SEEN, STARTS, Writer
from support import run
from support.source_text import module_from

_WRITERS = {17: ProductWriter, 7: MemoryWriter, 5: FragmentWriter, 1: Writer}


def generate(seed):
    return next(writer for every, writer in _WRITERS.items() if seed % every == every - 1)(seed).program()


def _arguments(program, seed):
    """The kernel's arguments, and the whole of the memory that it may write."""
    arrays, pools = arguments.build(program.views, seed)
    starts = np.random.default_rng(seed).integers(-2, 5, STARTS, np.int32)
    seen = np.zeros((program.blocks, SEEN, *program.shape), np.float32)
    return (*arrays, starts, seen, 2 + seed % 2), [*pools, seen]


def fault(seed, on_gpu=False):
    """What cudalang does wrong with the seed's program, or None. An error of the model's is raised."""
    program = generate(seed)
    given, expected = _arguments(program, seed)
    model.run(program.source, given, program.blocks)
    given, actual = _arguments(program, seed)
    stream = None if on_gpu else cl.Simulator(program.arch, seed=seed if seed % 4 == 0 else None)
    sharing = mock.patch.object(lifetimes, "_WORTH_SHARING", 0 if seed % 7 == 6 else lifetimes._WORTH_SHARING)
    try:
        with warnings.catch_warnings(action="ignore", category=cl.CudaLangWarning), sharing:
            run(
                module_from(program.source)["kernel"],
                *given,
                blocks=program.blocks,
                threads=None,
                stream=stream,
            )
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    for at, (ours, theirs) in enumerate(zip(actual, expected, strict=True)):
        if (differs := ours != theirs).any():
            places = np.argwhere(differs)[:3].tolist()
            return f"wrong result: memory {at} at {places}: {ours[differs][:3]} != {theirs[differs][:3]}"
    return None


def examine(seed, on_gpu):
    """Print the program if it fails, and return whether it passed."""
    if (found := fault(seed, on_gpu)) is not None:
        program = generate(seed)
        print(f"seed {seed}: {found}", *program.views, program.source, sep="\n", flush=True)
    return found is None
