"""``parallelize``: an unmodified model, spread over devices or replayed."""
