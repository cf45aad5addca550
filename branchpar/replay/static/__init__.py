"""What ``static=True`` adds to branches and graphs: recordings, and fused like branches."""
