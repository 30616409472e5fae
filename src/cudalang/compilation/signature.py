"""The types that a kernel is compiled for."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from cudalang import hints
from cudalang.abi.constraints import Constraint, ScalarConstraint
from cudalang.abi.plan import Parameter
from cudalang.compilation import specialization
from cudalang.compilation.definition import KernelDefinition, definition_of
from cudalang.dtypes import DType
from cudalang.errors import InvalidValueError, TypeCheckingError
from cudalang.frontend.structure import is_frozen_dataclass
from cudalang.ops.parameters import declare_parameter


@dataclass(frozen=True)
class CallingConvention:
    """How arguments reach the entry function. There is one convention: see `LaunchPlan.slots`."""

    @classmethod
    def cutile_python_v1(cls) -> CallingConvention:
        return cls()

    @classmethod
    def cutile_python_v3(cls) -> CallingConvention:
        return cls()


@dataclass(frozen=True)
class KernelSignature:
    """A constraint for each run-time parameter, and a bare value for each constant.

    Tuples and frozen dataclasses may hold either. `symbol` names the entry function.
    """

    parameters: Sequence[Any]
    symbol: str | None = None
    calling_convention: CallingConvention | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.parameters, tuple | list):
            raise InvalidValueError(
                f"parameters must be a list or a tuple, not {type(self.parameters).__name__}"
            )
        object.__setattr__(self, "parameters", tuple(self.parameters))
        if isinstance(self.symbol, CallingConvention):
            object.__setattr__(self, "symbol", None)

    @classmethod
    def from_kernel_args(
        cls,
        kernel: object,
        args: Sequence[Any],
        calling_convention: CallingConvention | None = None,
        *,
        symbol: str | None = None,
    ) -> KernelSignature:
        """The signature that launching `kernel` with `args` would compile."""
        keys, _ = specialization.split_arguments(definition_of(kernel), args)
        return cls([specialization.build_parameter(key) for key in keys], symbol, calling_convention)


def constants_of(definition: KernelDefinition, signature: KernelSignature) -> dict[str, object]:
    given = definition.with_defaults(signature.parameters)
    pairs = zip(definition.parameters(len(given)), given, strict=True)
    return {name: value for (name, _), value in pairs if not isinstance(value, Constraint)}


def declare_parameters(
    definition: KernelDefinition, signature: KernelSignature
) -> tuple[list[Any], list[Parameter]]:
    """The arguments with which the kernel's body is evaluated, and the run-time parameters among them."""
    declared: list[Parameter] = []

    def declare(name: str, annotation: object, given: Any) -> Any:
        if isinstance(given, Constraint):
            if hints.is_constant(annotation):
                raise TypeCheckingError(f"parameter '{name}' is a Constant, so the signature needs its value")
            if isinstance(annotation, DType) and given != ScalarConstraint(annotation):
                raise TypeCheckingError(
                    f"parameter '{name}' is annotated as {annotation}, but the signature has {given}"
                )
            declared.append(Parameter(name, given))
            return declare_parameter(len(declared) - 1, name, given)
        if hints.is_constant(annotation):
            return specialization.checked_constant(annotation, given)
        if isinstance(given, tuple) or is_frozen_dataclass(type(given)):
            items = [declare(*member) for member in specialization.members(name, annotation, given)]
            return specialization.rebuild(*specialization.rebuilder(given), items)
        return annotation(given) if isinstance(annotation, DType) and given is not None else given

    given = definition.with_defaults(signature.parameters)
    pairs = zip(definition.parameters(len(given)), given, strict=True)
    return [*definition.bound_to, *(declare(*parameter, value) for parameter, value in pairs)], declared
