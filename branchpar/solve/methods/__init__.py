"""The algorithms. Each is one step for a batch, with no wait for the device in it."""
