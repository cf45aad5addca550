"""``static=True`` for branches and graphs: replay as CUDA graphs, and fusion of equal branches."""
