"""Save a sweep, and resume only the same one."""
