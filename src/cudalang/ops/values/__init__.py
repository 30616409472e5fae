"""The Python objects that stand for run-time values."""
