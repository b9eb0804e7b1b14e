"""Helpers that add nodes, constants, inputs and outputs to an ONNX graph."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import onnx

OPSET, IR_VERSION = 18, 8  # the oldest that torch's exporter writes, so that most runtimes read it


class TensorSpec(NamedTuple):
    """An input or an output, which is a batch of such arrays."""

    dtype: Any
    shape: tuple[int, ...]
    meaning: str = ""

    def __str__(self) -> str:
        return f"{np.dtype(self.dtype)} of shape ({', '.join(['batch', *map(str, self.shape)])}): {self.meaning}"

    def declared(self, name: str) -> onnx.ValueInfoProto:
        return onnx.helper.make_tensor_value_info(name, onnx_type(self.dtype), ["batch", *map(int, self.shape)])


def onnx_type(dtype: Any) -> int:
    return onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


class Graph:
    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []

    def __call__(self, operator: str, *inputs: Any, name: str = "", **attributes: Any) -> str:
        """Add a node and return its output's name. An input that is not a name becomes a constant."""
        names = [value if isinstance(value, str) else self.constant(value) for value in inputs]
        name = name or f"{operator.lower()}{len(self.nodes)}"
        self.nodes.append(onnx.helper.make_node(operator, names, [name], **attributes))
        return name

    def constant(self, value: Any) -> str:
        name = f"constant{len(self.constants)}"
        self.constants.append(onnx.numpy_helper.from_array(np.asarray(value), name))
        return name

    def cast(self, value: Any, dtype: Any) -> str:
        return self("Cast", value, to=onnx_type(dtype))

    def reshape(self, value: str, *shape: int, name: str = "") -> str:
        """To (batch, *shape)."""
        return self("Reshape", value, np.array([0, *shape], np.int64), name=name)

    def include(self, model: onnx.ModelProto, values: Iterable[str]) -> list[str]:
        """Apply a model to a value for each of its inputs."""
        inner = onnx.compose.add_prefix(model, "play/").graph
        for port, value in zip(inner.input, values, strict=True):
            self("Identity", value, name=port.name)
        self.nodes += inner.node
        self.constants += inner.initializer
        return [port.name for port in inner.output]

    def model(self, inputs: Mapping[str, TensorSpec], outputs: Mapping[str, TensorSpec]) -> onnx.ModelProto:
        declared = [[port.declared(name) for name, port in ports.items()] for ports in (inputs, outputs)]
        body = onnx.helper.make_graph(self.nodes, "policy", declared[0], declared[1], self.constants)
        opsets = [onnx.helper.make_opsetid("", OPSET)]
        return onnx.helper.make_model(body, opset_imports=opsets, ir_version=IR_VERSION)
