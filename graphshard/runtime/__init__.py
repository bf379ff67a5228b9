"""Runs sharded models on real ranks. See docs/runtime.md."""
