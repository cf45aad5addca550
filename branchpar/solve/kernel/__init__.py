"""Generate one CPU or CUDA kernel that runs a whole solve, from the function and the method."""
