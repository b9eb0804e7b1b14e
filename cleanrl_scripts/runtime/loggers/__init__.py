"""Logging: TensorBoard, Weights & Biases and the progress bar."""
