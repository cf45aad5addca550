"""Trace the torch operations that code runs, and what each reads, writes and waits for."""
