"""Products of fp8 matrices with a scale for each block."""
