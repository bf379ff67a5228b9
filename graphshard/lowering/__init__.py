"""From a sharded model and a rank to the program that the rank runs. It needs no onnxruntime."""
