"""See the operations that code runs, and what each reads, writes and waits for."""
