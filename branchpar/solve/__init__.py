"""Many small optimisation problems in one call."""
