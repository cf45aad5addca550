"""``ParallelBranches`` and ``BranchGraph``: where each part runs, and its eager calls."""
