"""Recording work as CUDA graphs, and deciding when a recording may be replayed."""
