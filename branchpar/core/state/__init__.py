"""The Python state that code reads and writes: which it is, and whether it has changed."""
