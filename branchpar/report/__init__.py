"""Reports on where branches are placed and how fast they run, and the self-check."""
