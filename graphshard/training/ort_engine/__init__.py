"""Data-parallel training on the onnxruntime-training package."""
