"""From a model to the graphs that the ranks train with."""
