"""What the tests share. A test is written once: it runs on the GPU if there is one, else on the simulator."""

import contextlib
import linecache
import os

import numpy as np
import pytest

import cudalang as cl
from cudalang import driver, dtypes

ON_GPU = driver.has_gpu() and not os.environ.get("CUDALANG_SIMULATE")
# CI's matrix narrows this to one target for each job.
TARGETS = os.environ.get(
    "CUDALANG_TEST_TARGETS", "sm_75,sm_80,sm_86,sm_89,sm_90,sm_90a,sm_100a,sm_100f,sm_103a,sm_120a"
).split(",")


def as_kernel(function):
    return function if isinstance(function, cl.Kernel) else cl.kernel(function)


def run(kernel, *args, blocks=1, threads=1, stream=None, **options):
    """Launch a kernel or a plain function on NumPy arrays, and wait for it."""
    stream = stream or cl.default_stream()
    cl.launch(stream, blocks, threads, as_kernel(kernel), args, **options)
    stream.synchronize()


def compile_for(arch, kernel, *args, **options):
    """Compile for a target, with the signature that these arguments have."""
    return cl.compile_simt(kernel, [cl.KernelSignature.from_kernel_args(kernel, args)], arch=arch, **options)


def array(values, dtype):
    return np.array(values, dtypes.numpy_dtype(dtype))


def zeros(shape, dtype=cl.int32):
    return np.zeros(shape, dtypes.numpy_dtype(dtype))


@contextlib.contextmanager
def refused(error, match=None, at=None):
    """Expect `error`, reported at a line of the test's own that contains `at`."""
    with pytest.raises(error, match=match) as caught:
        yield caught
    frame = caught.value.location.frames()[-1]
    assert not cl.errors.is_library_file(frame.file)
    assert (at or "") in linecache.getline(frame.file, frame.line)
