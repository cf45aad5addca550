"""Run like models as one, on batched kernels."""
