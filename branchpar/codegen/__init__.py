"""Scalar code for generated kernels: its expressions, their text, and the compilers."""
