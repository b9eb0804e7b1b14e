"""The parts of `export_onnx`. `export` is the way in.

origin       which script made a model, and whether it may be imported
opening      the model's policy and environment, under that script
policy       the graph around the script's `play`: normalisation, masks, joint actions and bounds
from_torch   `play` as ONNX nodes, for each framework
from_jax
nodes        a graph that is being written
checking     whether the graph acts as the policy does
"""

import os

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # onnxruntime reads this when it is imported
