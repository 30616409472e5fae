"""Traces an error of ptxas back to the call of `inline_ptx` that caused it."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator, Sequence

from cudalang.errors import CompilerExecutionError
from cudalang.ir.nodes import Function

_COMPLAINT = re.compile(r"line (\d+); (?:error|fatal) *: *(.*)")
_STATEMENT = re.compile(r"// begin inline asm\n(.*?)// end inline asm", re.DOTALL)


@contextlib.contextmanager
def blaming_inline_ptx(ptx: str, functions: Sequence[Function]) -> Iterator[None]:
    try:
        yield
    except CompilerExecutionError as error:
        complaint = _COMPLAINT.search(error.message)
        blamed = complaint and _blame(ptx, functions, int(complaint[1]), complaint[2], error.hint)
        raise blamed or error from None


def _last_line(text: str) -> str:
    return text.strip().rpartition("\n")[2].strip()


def _blame(
    ptx: str, functions: Sequence[Function], line: int, problem: str, hint: str | None
) -> CompilerExecutionError | None:
    # The last line of each text is a comment that names its place in the Python source.
    locations = {
        _last_line(op.attributes["text"]): op.location
        for function in functions
        for op in function.body.walk()
        if op.opcode == "inline_ptx" and op.attributes["constraints"]
    }
    lines = ptx.split("\n")
    position = sum(len(text) + 1 for text in lines[: line - 1])
    earlier = [
        found
        for found in _STATEMENT.finditer(ptx)
        if found.start() <= position and _last_line(found[1]) in locations
    ]
    if not earlier:
        return None
    if position < earlier[-1].end():
        message = f"the inline PTX `{lines[line - 1].strip()}` is not valid: {problem}"
    elif "Parsing error" in problem:  # a text that stops short is noticed only after it
        message = "the inline PTX is incomplete: a semicolon or a brace is missing"
        earlier = [found for found in earlier if found[1].count("{") != found[1].count("}")] or earlier
    else:
        return None
    return CompilerExecutionError(message, hint, locations[_last_line(earlier[-1][1])])
