"""Modifier choices that several families share."""

from cudalang.isa.gates import ANYWHERE, SM90

FLAG = (False, True)
AXES = ("x", "y", "z")
# How LLVM's names spell a type: alone at the end, and on either side of a conversion's "2".
LLVM_LETTERS = {
    "s16": "s",
    "u16": "us",
    "s32": "i",
    "u32": "ui",
    "s64": "ll",
    "u64": "ull",
    "f32": "f",
    "f64": "d",
}
ROUNDINGS = ("rn", "rz", "rm", "rp")
SCOPES = {"gpu": ANYWHERE, "cta": ANYWHERE, "cluster": SM90, "sys": ANYWHERE}
SPACES = {"generic": ANYWHERE, "global": ANYWHERE, "shared": ANYWHERE, "shared::cluster": SM90}
