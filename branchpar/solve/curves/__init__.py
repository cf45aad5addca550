"""``curve_fit``: SciPy-style fitting of many curves at once, built on ``least_squares``."""
