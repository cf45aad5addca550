"""``CapturedStep``: replay a whole training step, optimizers included, as a CUDA graph."""
