"""Work on several processes: ranks, their collectives, and DDP's buckets."""
