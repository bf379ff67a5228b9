"""The sharded model on disk: its ops, its manifest and its weight files. See docs/format.md."""
