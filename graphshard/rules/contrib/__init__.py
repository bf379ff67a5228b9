"""Rules for onnxruntime's own ops, a file for each family."""
