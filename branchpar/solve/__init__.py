"""Solvers that fit or minimise many small, independent problems in one call."""
