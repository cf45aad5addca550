"""A whole solve as one kernel, generated from the function and the method."""
