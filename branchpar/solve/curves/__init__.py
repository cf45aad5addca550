"""``curve_fit``, on top of least squares."""
