"""``CapturedStep``: a whole step, with its optimizers."""
