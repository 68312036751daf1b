"""The `packtune` command: its options, the plan's picture and the progress table."""
