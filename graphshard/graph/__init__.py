"""Loading a model, knowing its values' sizes, and adding nodes to it."""
