"""A Trainer's part on each rank. It imports nothing of the compiler."""
