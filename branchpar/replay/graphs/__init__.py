"""Capture and launch CUDA graphs."""
