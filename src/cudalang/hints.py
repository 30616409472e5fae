"""The `Constant` annotation, and reading annotations whether or not they are strings."""

from __future__ import annotations

import functools
import re
import sys
from collections.abc import Mapping
from typing import Annotated, Any, TypeAlias, TypeVar, get_origin

_T = TypeVar("_T")
_MARKER = "cudalang.Constant"

Constant: TypeAlias = Annotated[_T, _MARKER]
"""Marks a kernel parameter or a dataclass field as a compile-time value: `Constant` or `Constant[int]`."""


def is_constant(annotation: object) -> bool:
    return get_origin(annotation) is Annotated and _MARKER in getattr(annotation, "__metadata__", ())


def resolve(annotation: object, namespace: Mapping[str, Any]) -> object:
    """Evaluate an annotation that was written as a string. One that cannot be evaluated means nothing."""
    if not isinstance(annotation, str):
        return annotation
    try:
        return resolve(eval(annotation, {}, namespace), {})
    except Exception:
        return Constant if re.match(r"(\w+\.)*Constant\b", annotation) else None


@functools.lru_cache(maxsize=1024)
def field_annotations(cls: type) -> dict[str, object]:
    """The annotations of a class and its bases, by field name."""
    found: dict[str, object] = {}
    for base in reversed(cls.__mro__):
        namespace = getattr(sys.modules.get(base.__module__), "__dict__", {})
        for name, annotation in vars(base).get("__annotations__", {}).items():
            found[name] = resolve(annotation, namespace)
    return found
