"""Save checkpoints of ``fit``, and resume from one only if the run's settings match."""
