"""Our policy networks as ONNX nodes, from their weights under torch's or flax's names."""

import re
from typing import Any

import numpy as np
import onnx

from ..runtime.interface import Arrays

STRIDES = {8: 4, 4: 2, 3: 1, 5: 5}  # of each size of kernel that we use


class Graph:
    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []

    def __call__(self, operator: str, *inputs: Any, name: str = "", **attributes: Any) -> str:
        """Add a node and return its output's name. An input that is not a name becomes a constant."""
        names = []
        for value in inputs:
            if not isinstance(value, str):
                self.constants.append(onnx.numpy_helper.from_array(np.asarray(value), f"c{len(self.constants)}"))
            names.append(value if isinstance(value, str) else self.constants[-1].name)
        name = name or f"{operator.lower()}{len(self.nodes)}"
        self.nodes.append(onnx.helper.make_node(operator, names, [name], **attributes))
        return name

    def cast(self, value: str, dtype: Any) -> str:
        return self("Cast", value, to=onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def reshape(self, value: str, *shape: int, name: str = "") -> str:
        """To (batch, *shape)."""
        return self("Reshape", value, np.array([0, *shape], np.int64), name=name)


def layers(weights: Arrays, pattern: str) -> list[tuple[np.ndarray, np.ndarray]]:
    """The kernel, in torch's layout, and the bias of each layer whose name matches, in the order of their numbers."""
    found = []
    for name in sorted(weights, key=lambda name: [int(number) for number in re.findall(r"\d+", name)]):
        if match := re.fullmatch(rf"({pattern}[./])(weight|kernel)", name):
            kernel = weights[name]
            if name.endswith("kernel"):
                kernel = kernel.transpose(3, 2, 0, 1) if kernel.ndim == 4 else kernel.T
            found.append((kernel, weights[f"{match[1]}bias"]))
    return found


def dense(graph: Graph, features: str, stack: list[tuple[np.ndarray, np.ndarray]], relu_last: bool = False) -> str:
    """Weights of one dimension are those of a LayerNorm, which comes before its layer's ReLU."""
    for number, (kernel, bias) in enumerate(stack, 1):
        if kernel.ndim == 1:
            features = graph("LayerNormalization", features, kernel, bias)
        else:
            features = graph("Gemm", features, kernel, bias, transB=1)
        if stack[number][0].ndim > 1 if number < len(stack) else relu_last:
            features = graph("Relu", features)
    return features


def convolve(graph: Graph, images: str, weights: Arrays, flax: bool) -> str:
    """Weights of three dimensions are those of a LayerNorm over a feature map, with channels last, and such a
    network flattens its maps that way too, as flax does.
    """
    stack = layers(weights, r"(?:encoder\.|params/Conv_)\d+")
    for number, (kernel, bias) in enumerate(stack, 1):
        if kernel.ndim == 3:
            images = graph("LayerNormalization", images, kernel.transpose(2, 0, 1), bias.transpose(2, 0, 1), axis=1)
        else:
            images = graph("Conv", images, kernel, bias, strides=[STRIDES[kernel.shape[2]]] * 2)
        if number == len(stack) or stack[number][0].ndim == 4:
            images = graph("Relu", images)
    return graph("Flatten", graph("Transpose", images, perm=[0, 2, 3, 1]) if flax or stack[-1][0].ndim == 3 else images)


def expected_returns(graph: Graph, features: str, weights: Arrays) -> str:
    """The streams without their noise, and the mean of each action's distribution."""

    def stream(name: str) -> str:
        stack = [*layers(weights, f"{name}.hidden.mean"), *layers(weights, f"{name}.output.mean")]
        return dense(graph, features, stack)

    atoms = len(weights["support"])
    logits = advantage = graph.reshape(stream("advantage"), len(weights["advantage.output.mean.bias"]) // atoms, atoms)
    if "value.output.mean.bias" in weights:
        logits = graph("Add", graph.reshape(stream("value"), 1, atoms), advantage)
        logits = graph("Sub", logits, graph("ReduceMean", advantage, axes=[1]))
    return graph("MatMul", graph("Softmax", logits, axis=2), weights["support"])


def network(graph: Graph, inputs: str, weights: Arrays, pixels: bool) -> str:
    """From features or (batch, channels, height, width) images, to each action's value or the actor's outputs."""
    flax = any(name.startswith("params/") for name in weights)
    if pixels:
        inputs = convolve(graph, inputs, weights, flax)
    if "support" in weights:
        features = inputs if pixels else dense(graph, inputs, layers(weights, r"encoder\.\d+"), relu_last=True)
        return expected_returns(graph, features, weights)
    stack = layers(weights, r"(?:|head\.|layers\.|params/(?:MLP_0/)?Dense_)\d+")
    return dense(graph, inputs, stack[::-1] if flax and pixels else stack)  # there flax numbers the output layer first
