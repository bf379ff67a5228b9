"""The passes that decide how each value and each node is split."""
