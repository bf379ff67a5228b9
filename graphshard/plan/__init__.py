"""What a user asks for: a plan's syntax, its names and its annotations."""
