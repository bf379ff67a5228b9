"""The passes that bring a model to one form, and find its sizes and dimensions."""
