"""What lets a Session stand in for an `onnxruntime.InferenceSession`."""
