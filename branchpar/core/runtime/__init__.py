"""What eager calls and replays share: streams, random generators, and the names in errors."""
