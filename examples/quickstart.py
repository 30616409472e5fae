"""Compile a kernel, look at what came out, and run it: on a GPU if there is one, else on the simulator."""

import numpy as np

import cudalang as cl


@cl.kernel
def saxpy(a, x, y):
    i = cl.block_index(0) * cl.thread_count(0) + cl.thread_index(0)
    if i < x.shape[0]:
        y[i] = a * x[i] + y[i]


def main() -> None:
    x = np.linspace(0, 1, 1000, dtype=np.float32)
    y = np.ones_like(x)

    signature = cl.KernelSignature.from_kernel_args(saxpy, (2.0, x, y))
    compiled = cl.compile_simt(saxpy, [signature], arch="sm_90a")
    print(compiled.hir)
    print(compiled.ptx[compiled.ptx.index(".visible") :].strip())
    print(
        f"\nA cubin of {len(compiled.cubin):,} bytes, with {compiled.resources.registers} registers a thread."
    )

    stream = cl.default_stream()
    cl.launch(stream, cl.cdiv(x.size, 256), 256, saxpy, (2.0, x, y))
    stream.synchronize()
    np.testing.assert_allclose(y, 2 * x + 1, rtol=1e-6)
    print(f"y = 2x + 1 is right on {cl.device_properties().name}.")


if __name__ == "__main__":
    main()
