"""Watch real calls: the one tracer, the table of operations, and a call's signature."""
