"""Whole runs of a trainer: batches, epochs, their history and their checkpoints."""
