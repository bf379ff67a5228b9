"""Training data: its files, its order and its batches."""
