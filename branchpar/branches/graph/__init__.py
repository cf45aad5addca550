"""``BranchGraph``: any graph of models."""
