"""``parallelize``, which finds the branches of an unmodified model."""
