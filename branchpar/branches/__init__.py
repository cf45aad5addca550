"""``ParallelBranches``, ``BranchGraph`` and ``parallelize``: placement and eager execution."""
