"""Reports about where and how work runs."""
