"""Read a solver's arguments: the problems' arrays, labels, starting values and bounds."""
