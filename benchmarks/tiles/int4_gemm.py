"""4-bit weights times 16 rows, beside cuBLAS on the unpacked weights. Ours includes clearing the result."""

import torch
from tile_examples import assert_near, example


def case(outputs, inputs):
    names = example("int4_gemm")
    tokens, group = names["TOKENS"], names["GROUP"]
    x = torch.randn(tokens, inputs, dtype=torch.bfloat16, device="cuda")
    integers = torch.randint(-8, 8, (inputs // group, outputs, group), dtype=torch.int8, device="cuda")
    scales = torch.rand(inputs // group, outputs, dtype=x.dtype, device="cuda")
    packed = names["pack"](integers).view(torch.int32)
    exact = (integers * scales[..., None].float()).transpose(0, 1).reshape(outputs, inputs)
    weights = exact.to(x.dtype)

    def ours():
        return names["product"](x, packed, scales)

    def check():
        assert_near(ours(), x.double() @ exact.double().T, 1e-4)

    return f"{tokens} × {outputs} × {inputs}", ours, {"cuBLAS, unpacked": lambda: x @ weights.T}, check


def cases():
    yield case(8192, 8192)
    yield case(28672, 8192)
