"""The whole instruction table, and its rows by the names of their intrinsics."""

from __future__ import annotations

import functools
import importlib
import itertools
import pkgutil
import re
from collections.abc import Iterator
from typing import NamedTuple

from cudalang.errors import InvalidValueError
from cudalang.isa import rows
from cudalang.isa.instruction import Choice, Form, Instruction

_MOST_NAMED_CHOICES = 8


class Intrinsic(NamedTuple):
    row: Instruction
    chosen: dict[str, Choice]


@functools.cache
def rows_by_module() -> dict[str, list[Instruction]]:
    """Every row, under the name of the module of `rows` that defines it."""
    found: dict[Instruction, str] = {}
    for module in pkgutil.iter_modules(rows.__path__):
        for value in vars(importlib.import_module(f"{rows.__name__}.{module.name}")).values():
            if isinstance(value, Instruction):
                found.setdefault(value, module.name)
    return {name: [row for row in found if found[row] == name] for name in dict.fromkeys(found.values())}


def all_rows() -> Iterator[Instruction]:
    return itertools.chain.from_iterable(rows_by_module().values())


def python_name(form: Form) -> str:
    return form.intrinsic.removeprefix("llvm.nvvm.").replace(".", "_")


def immediates(row: Instruction) -> list[str]:
    """The modifiers that are numbers from a range."""
    return [
        name
        for name, choices in row.modifiers.items()
        if len(choices) > _MOST_NAMED_CHOICES
        and all(type(choice) is int for choice in choices)
        and name not in row.naming_modifiers()
    ]


def _naming_modifiers(row: Instruction) -> list[str]:
    """A name with a derived field may depend on any modifier."""
    if set(re.findall(r"<\.?(\w+)", row.name)) <= row.modifiers.keys():
        return row.naming_modifiers()
    return [name for name in row.modifiers if name not in immediates(row)]


@functools.cache
def intrinsics_of(row: Instruction) -> dict[str, Intrinsic]:
    """Each name of the row, with the first choices that give it."""
    naming, found = _naming_modifiers(row), dict[str, Intrinsic]()
    for choices in itertools.product(*(row.modifiers[name] for name in naming)):
        chosen = dict(zip(naming, choices, strict=True))
        try:
            name = python_name(row.form(**chosen))
        except InvalidValueError:
            continue
        found.setdefault(name, Intrinsic(row, chosen))
    return found


def find_intrinsic(name: str) -> Intrinsic | None:
    for row in all_rows():
        if name.startswith(row.name.partition("<")[0].replace("::", "_").replace(".", "_")):
            if found := intrinsics_of(row).get(name):
                return found
    return None


def intrinsic_names() -> list[str]:
    return [name for row in all_rows() for name in intrinsics_of(row)]
