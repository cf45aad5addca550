"""The measurements behind ``profile``, and their analysis."""
