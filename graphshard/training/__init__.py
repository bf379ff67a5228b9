"""Training: `Trainer` and `train` in the caller, and a `Learner` on each rank."""
