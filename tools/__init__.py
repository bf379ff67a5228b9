"""Scripts for those who work on graphshard. They are not installed with it."""
