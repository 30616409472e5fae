"""Modifier choices that several families share."""

from cudalang.isa.gates import ANYWHERE, SM90

FLAG = (False, True)
AXES = ("x", "y", "z")
ROUNDINGS = ("rn", "rz", "rm", "rp")
SCOPES = {"gpu": ANYWHERE, "cta": ANYWHERE, "cluster": SM90, "sys": ANYWHERE}
SPACES = {"generic": ANYWHERE, "global": ANYWHERE, "shared": ANYWHERE, "shared::cluster": SM90}
