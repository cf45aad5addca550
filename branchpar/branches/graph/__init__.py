"""``BranchGraph``: run modules and functions that form a directed acyclic graph."""
