"""Processes: starting ranks, watching them, and telling whether a launcher started this one."""
