"""Fuse models that run the same operations, so that batched kernels serve them all."""
