"""Exports a model to ONNX, for the command `export_onnx`. `export.py` calls the other modules."""

import os

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # onnxruntime reads this when it is imported
