"""Converts a torch script's `play` to ONNX nodes, with torch's exporter."""

import logging
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from onnx_ir.passes.common import ClearMetadataAndDocStringPass

from ..runtime.errors import BadInput
from .graph_builder import OPSET, Graph


class PolicyModule(torch.nn.Module):
    """The exporter takes a module, and an agent is none."""

    def __init__(self, play: Callable, agent: Any) -> None:
        super().__init__()
        self.policy = agent.policy
        self.play = lambda inputs: play(agent, *inputs)

    def forward(self, inputs: list[torch.Tensor]) -> Any:
        return self.play(inputs)


def first_cause(error: BaseException) -> str:
    while error.__cause__:
        error = error.__cause__
    first_line = str(error).partition("\n")[0]
    return f"{type(error).__name__}: {first_line}"


def add_play(graph: Graph, examples: Mapping[str, np.ndarray], play: Callable, agent: Any) -> list[str]:
    """`examples` has the name of each input, and a batch of more than one, lest its size be taken for a constant."""
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)  # it warns of each optional package that is missing
    try:
        with torch.no_grad(), warnings.catch_warnings(action="ignore", category=FutureWarning):
            program = torch.onnx.export(
                PolicyModule(play, agent).eval(),
                ([torch.from_numpy(example) for example in examples.values()],),
                dynamic_shapes=([{0: torch.export.Dim.AUTO} for _ in examples],),
                opset_version=OPSET,
                dynamo=True,
                optimize=True,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        raise BadInput(f"torch.onnx.export cannot convert the script's play ({first_cause(error)})") from error
    assert program is not None
    ClearMetadataAndDocStringPass()(program.model)  # each node has a stack trace, with this machine's paths
    return graph.include(program.model_proto, examples)
