"""Counting what a sharded model costs, and choosing the mesh that costs least."""
