"""The fast path of ``ParallelTrainer``: fused groups, and models on forked streams."""
