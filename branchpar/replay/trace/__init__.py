"""Trace eager calls and captures, to find whether they repeat and can be replayed."""
