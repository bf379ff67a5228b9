"""Training data from files of text: their rows, and the tokens and labels of each."""
