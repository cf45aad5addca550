"""Find the Python state that code reads and writes, detect changes to it, and undo them."""
