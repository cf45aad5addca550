"""Optimizer updates that can be part of a CUDA graph."""
