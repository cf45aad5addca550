"""The caller's function and its derivatives, for many problems at once."""
