"""HIR as text."""

from __future__ import annotations

from cudalang.ir.nodes import Function, Operation, Region, Value


def format_function(function: Function) -> str:
    bounds = "".join(f" {name}={value}" for name, value in vars(function.bounds).items() if value)
    printer = _Printer()
    printer.print_operations(function.slots, 1)
    printer.print_region(function.body, 1)
    return "\n".join([f"kernel {function.symbol}{bounds} {{", *printer.lines, "}", ""])


class _Printer:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self._values: dict[Value, str] = {}
        self._labels: dict[Operation, str] = {}

    def print_region(self, region: Region, depth: int) -> None:
        if region.arguments:
            self.lines.append(f"{'  ' * depth}({self._define(region.arguments)}):")
        self.print_operations(region.operations, depth)

    def print_operations(self, operations: list[Operation], depth: int) -> None:
        indent = "  " * depth
        for op in operations:
            self.lines.append(indent + self._format(op))
            for number, inner in enumerate(op.regions, start=1):
                self.print_region(inner, depth + 1)
                self.lines.append(indent + ("}" if number == len(op.regions) else "} else {"))

    def _format(self, op: Operation) -> str:
        words = [f"{self._define(op.results)} ="] if op.results else []
        words.append(op.opcode)
        if op.regions:
            words.append(self._labels.setdefault(op, f"^{len(self._labels)}"))
        if op.operands:
            words.append(", ".join(map(self._use, op.operands)))
        for name, value in op.attributes.items():
            if value is not None and value is not False:
                shown = self._labels[value] if name == "target" else repr(value)
                words.append(name if value is True else f"{name}={shown}")
        if op.regions:
            words.append("{")
        return " ".join(words) + (f"  # {op.location.brief()}" if op.location else "")

    def _define(self, values: list[Value]) -> str:
        names = [self._values.setdefault(value, f"%{len(self._values)}") for value in values]
        return ", ".join(f"{name}: {value.dtype}" for name, value in zip(names, values, strict=True))

    def _use(self, value: Value) -> str:
        return self._values[value] if value.constant is None else f"{value.dtype}({value.constant})"
