"""``ParallelTrainer``, which trains many models at once, with its ``fit`` and checkpoints."""
