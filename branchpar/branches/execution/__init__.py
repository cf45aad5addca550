"""Turn a plan of tasks into a schedule of copies, waits and runs, and go through it."""
