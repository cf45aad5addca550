"""Turn a plan of tasks into a schedule of copies, waits and runs, and execute that schedule."""
