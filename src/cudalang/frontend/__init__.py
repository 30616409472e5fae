"""Evaluates a kernel's AST: compile-time values run as Python, and the rest becomes HIR."""
