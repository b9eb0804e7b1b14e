"""The parts of `export_onnx`: whose network a model is, its graph, and the check of the result."""
