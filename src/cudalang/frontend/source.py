"""Finds the syntax tree of a Python function."""

from __future__ import annotations
import __future__

import ast
import functools
import linecache
import os
import time
from collections import defaultdict
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import NamedTuple

from cudalang import python_syntax
from cudalang.errors import UnsupportedSyntaxError

FunctionNode = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
STATIC_SCOPE = "<static>"  # the name of the function in which a compile-time expression runs


def _process_start_time() -> float:
    try:
        with open("/proc/self/stat") as stat:
            ticks = int(stat.read().rpartition(")")[2].split()[19])
        return time.time() - time.clock_gettime(time.CLOCK_BOOTTIME) + ticks / os.sysconf("SC_CLK_TCK")
    except (OSError, AttributeError):
        return 0.0


_PROCESS_START_TIME = _process_start_time()


class _Module(NamedTuple):
    tree: ast.Module
    functions: dict[tuple[str, int], list[FunctionNode]]  # by name and first line


def read_source(function: FunctionType) -> list[str]:
    """The current lines of the file or notebook cell that defines a function."""
    file = function.__code__.co_filename
    linecache.checkcache(file)
    return linecache.getlines(file, function.__globals__)


_NODES: dict[int, tuple[CodeType, FunctionNode]] = {}  # by identity: equal code can come from unequal source


def find_node(function: FunctionType, lines: list[str] | None = None) -> FunctionNode:
    """The definition of `function`, from `lines` if they were saved when it was defined."""
    code = function.__code__
    if id(code) not in _NODES:
        _NODES[id(code)] = code, _find(code, lines or read_source(function))
    return _NODES[id(code)][1]


def _find(code: CodeType, lines: list[str]) -> FunctionNode:
    if not lines:
        raise UnsupportedSyntaxError(
            f"the source of {code.co_name}() is not available: it was defined in {code.co_filename}",
            "Define kernels and their helpers in a .py file or a notebook cell, without %%time or the like.",
        )
    try:
        module = _parse("".join(lines))
        candidates = module.functions.get((code.co_name, code.co_firstlineno), [])
        if candidates and _still_matches(code, module.tree):
            return _choose(code, candidates)
    except SyntaxError:
        pass
    raise UnsupportedSyntaxError(
        f"{code.co_filename} has changed since {code.co_name}() was defined",
        "Reload the module, or restart Python.",
    )


@functools.lru_cache(maxsize=64)
def _parse(text: str) -> _Module:
    tree = python_syntax.parse(text)
    functions: dict[tuple[str, int], list[FunctionNode]] = defaultdict(list)
    for node in ast.walk(tree):
        if isinstance(node, ast.Lambda):
            functions["<lambda>", node.lineno].append(node)
        elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            first_line = node.decorator_list[0].lineno if node.decorator_list else node.lineno
            functions[node.name, first_line].append(node)
    return _Module(tree, functions)


def _choose(code: CodeType, candidates: list[FunctionNode]) -> FunctionNode:
    """Among lambdas on one line, the innermost whose body covers all the code's instructions."""
    spans = [
        ((line, column), (end_line, end_column))
        for line, end_line, column, end_column in code.co_positions()
        if line and end_line and column is not None and end_column
    ]

    def covers(node: FunctionNode) -> bool:
        body = node.body
        assert isinstance(body, ast.expr)
        start, end = (body.lineno, body.col_offset), (body.end_lineno, body.end_col_offset)
        return all(start <= first and last <= end for first, last in spans)

    if len(candidates) == 1:
        return candidates[0]
    matching = [node for node in candidates if (covers(node) if spans else _compiles_to(node, code))]
    if not matching:
        raise UnsupportedSyntaxError(
            f"cannot tell the lambdas on line {code.co_firstlineno} of {code.co_filename} apart",
            "Put each on a line of its own.",
        )
    return max(matching, key=lambda node: node.col_offset)


def _compiles_to(node: FunctionNode, code: CodeType) -> bool:
    """For code without columns, which is what Python 3.12 makes of a lambda that returns a constant."""
    assert isinstance(node, ast.Lambda)
    outer = compile(ast.Expression(node), "", "eval", dont_inherit=True)
    ours = [constant for constant in outer.co_consts if isinstance(constant, CodeType)][-1]
    parts = ("co_code", "co_consts", "co_names", "co_varnames", "co_argcount", "co_kwonlyargcount")
    return all(repr(getattr(ours, part)) == repr(getattr(code, part)) for part in parts)


def _still_matches(code: CodeType, tree: ast.Module) -> bool:
    """Whether a file that was saved while this process ran still holds the code that was loaded."""
    try:
        if os.stat(code.co_filename).st_mtime < _PROCESS_START_TIME:
            return True
    except OSError:
        return True
    # These two are compiled from a rewritten tree, so there is nothing to compare with.
    if any(name.startswith("@py") for inner in _nested_code(code) for name in inner.co_names):
        return True
    if code.co_qualname.startswith(STATIC_SCOPE):
        return True
    return code in _compile_all(tree, code.co_flags & __future__.annotations.compiler_flag)


@functools.lru_cache(maxsize=8)
def _compile_all(tree: ast.Module, flags: int) -> list[CodeType]:
    return list(_nested_code(python_syntax.compile_quietly(tree, flags)))


def _nested_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested_code(constant)


def global_names(code: CodeType) -> set[str]:
    """A superset of the globals that a function and those inside it read."""
    return {name for inner in _nested_code(code) for name in inner.co_names}
