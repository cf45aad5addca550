"""One executor for a graph of tasks, with its lanes and transfers."""
