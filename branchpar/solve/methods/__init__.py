"""The optimisation algorithms. Each steps a batch of problems without waiting for the device."""
