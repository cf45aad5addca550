"""Runtime support for eager calls and replays: streams, random generators and error notes."""
