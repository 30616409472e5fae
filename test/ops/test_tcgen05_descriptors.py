"""The expected words are written out from the bit tables of the PTX ISA."""

import dataclasses

import pytest

import cudalang as cl
from support import compile_for, refused, run, zeros

Shared = cl.Tcgen05SharedMemoryDescriptor
Plain = cl.Tcgen05InstructionDescriptor
Mxf8 = cl.Tcgen05Mxf8f6f4InstructionDescriptor
Mxf4 = cl.Tcgen05Mxf4InstructionDescriptor

ENCODINGS = [
    (Shared(0, 0, 0), 0x0000_4000_0000_0000),
    (Shared(0x400, 16, 1024, swizzle_mode=cl.SwizzleMode.SWIZZLE_128B), 0x4000_4040_0001_0040),
    (Shared(0x103_FFFF, 0x3FFFF, 0x7FFFF), 0x0000_7FFF_3FFF_3FFF),
    (Shared(0, 0, 0, 5, Shared.LeadingDimensionMode.ByteAddressAbsolute), 0x001A_4000_0000_0000),
    (Shared(0, 0, 0, swizzle_mode=cl.SwizzleMode.SWIZZLE_128B_ATOM_32B), 0x2000_4000_0000_0000),
    (Shared(0, 0, 0, swizzle_mode=cl.SwizzleMode.SWIZZLE_64B), 0x8000_4000_0000_0000),
    (Shared(0, 0, 0, swizzle_mode=cl.SwizzleMode.SWIZZLE_32B), 0xC000_4000_0000_0000),
    (Plain(), 0),
    (
        Plain(d_type=Plain.DType.F32, a_type=Plain.F16Type.BF16, b_type=Plain.F16Type.BF16, n=256, m=128),
        0x0840_0490,
    ),
    (Plain(3, True, True, Plain.DType.S32, Plain.I8Type.S8, Plain.I8Type.U8, n=8, m=64), 0x0402_00AF),
    (Plain(a_type=Plain.F8F6F4Type.E2M1, b_type=Plain.F8F6F4Type.E2M3, negate_a=True, m=256), 0x1000_2E80),
    (Plain(b_type=Plain.Tf32Type.TF32, negate_b=True, transpose_a=True), 0x0000_C800),
    (Plain(transpose_b=True, max_shift=Plain.MaxShift.MaxShift32), 0xC001_0000),
    (Mxf8(), 0x0080_0000),
    (
        Mxf8(b_scale_id=3, a_type=Mxf8.Type.E5M2, b_type=Mxf8.Type.E3M2, n=128, m=256, a_scale_id=1),
        0x30A0_10B0,
    ),
    (Mxf4(), 0x0080_0480),
    (
        Mxf4(True, 2, scale_format=Mxf4.ScaleFormat.UE4M3, m=128, k_dimension=Mxf4.KDimension.DenseK96),
        0x8800_04A4,
    ),
]


@pytest.mark.parametrize(("descriptor", "word"), ENCODINGS)
def test_on_the_host(descriptor, word):
    assert descriptor.encode() == word


def test_members_can_be_named():
    assert Plain(d_type="F32", a_type="E2M1", b_type="E5M2").encode() == 0x690
    assert Shared(0, 0, 0, swizzle_mode="SWIZZLE_64B").encode() == 0x8000_4000_0000_0000


def test_constant_fields_fold():
    def kernel():
        for descriptor, word in cl.static_iter(ENCODINGS):
            cl.static_assert(cl.ensure_constant(descriptor.encode()) == word, "a wrong word")
        cl.static_assert(cl.dtype_of(Shared(cl.int32(32), 0, 0).encode()) == cl.uint64, "a wrong type")
        cl.static_assert(dataclasses.replace(Plain(), n=cl.int16(8)).encode() == 0x20000, "a wrong word")

    assert "or.b" not in compile_for("sm_100a", kernel).ptx


def test_every_field_can_be_a_run_time_value():
    def kernel(fields, out):
        for row, (descriptor, _) in cl.static_iter(enumerate(ENCODINGS)):
            count = cl.static_eval(len(dataclasses.fields(descriptor)))
            loaded = [fields[row, at] for at in cl.static_iter(range(count))]
            out[row] = type(descriptor)(*loaded).encode()

    fields, out = zeros((len(ENCODINGS), 13)), zeros(len(ENCODINGS), cl.uint64)
    for row, (descriptor, _) in zip(fields, ENCODINGS, strict=True):
        values = [getattr(value, "value", value) for value in dataclasses.astuple(descriptor)]
        row[: len(values)] = values
    run(kernel, fields, out)
    assert out.tolist() == [word for _, word in ENCODINGS]


def test_the_start_can_be_an_array_a_pointer_or_an_address():
    def kernel(out):
        tile = cl.shared_array(1024, cl.float16, alignment=1024)
        address = cl.bitcast(tile.pointer(), cl.uint32)
        out[0] = address
        out[1] = Shared(tile, 0, 0).encode()
        out[2] = Shared(tile.pointer(64), 0, 0).encode()
        out[3] = Shared(cl.address_space_cast(tile.pointer(8), cl.MemorySpace.GENERIC), 0, 0).encode()
        out[4] = Shared(cl.int64(address), 0, 0).encode() + 2

    out = zeros(5, cl.uint64)
    run(kernel, out)
    start, *words = out.tolist()
    assert words == [(1 << 46) + start // 16 + units for units in (0, 8, 1, 2)]


@pytest.mark.parametrize(
    ("descriptor", "error", "message"),
    [
        (Plain(n=12), cl.InvalidValueError, "n must be a multiple of 8"),
        (Mxf8(m=64), cl.InvalidValueError, "m must be a multiple of 128"),
        (Mxf4(a_scale_id=4), cl.InvalidValueError, "a_scale_id must be from 0 to 3"),
        (Plain(a_type="F64"), cl.InvalidValueError, "a_type must be one of F16, BF16"),
        (Plain(n=1.5), cl.TypeCheckingError, "n must be an integer"),
        (Mxf4(a_type=Plain.F8F6F4Type.E2M1), cl.TypeCheckingError, "a_type takes this descriptor's Type"),
        (Shared(0, 0, 0, swizzle_mode="SWIZZLE_128B_ATOM_64B"), cl.InvalidValueError, "swizzle_mode must be"),
    ],
)
def test_bad_fields_are_refused(descriptor, error, message):
    def kernel():
        descriptor.encode()

    with pytest.raises(error, match=message):
        descriptor.encode()
    with refused(error, message, at="descriptor.encode()"):
        compile_for("sm_100a", kernel)
