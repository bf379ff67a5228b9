"""Rules for ONNX's ops, a file for each family."""
