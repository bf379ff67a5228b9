"""Low-rank adapters: finding a model's linear layers, adapting them, and saving the result."""
