"""Check that all that a recording depends on is unchanged."""
