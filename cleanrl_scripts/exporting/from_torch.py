"""A torch script's `play` as ONNX nodes, by torch's exporter."""

import logging
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from onnx_ir.passes.common import ClearMetadataAndDocStringPass

from ..runtime.errors import BadInput
from .nodes import OPSET, Graph


class Player(torch.nn.Module):
    """The exporter takes a module, and an agent is none."""

    def __init__(self, play: Callable, agent: Any) -> None:
        super().__init__()
        self.policy = agent.policy
        self.play = lambda observations: play(agent, observations)

    def forward(self, observations: torch.Tensor) -> torch.Tensor:
        return self.play(observations)


def first_cause(error: BaseException) -> str:
    while error.__cause__:
        error = error.__cause__
    first_line = str(error).partition("\n")[0]
    return f"{type(error).__name__}: {first_line}"


def add_play(graph: Graph, inputs: str, play: Callable, agent: Any, example: np.ndarray) -> str:
    """`example` is a batch of more than one, or the exporter would take its size for a constant."""
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)  # it warns of each optional package that is missing
    try:
        with torch.no_grad(), warnings.catch_warnings(action="ignore", category=FutureWarning):
            program = torch.onnx.export(
                Player(play, agent).eval(),
                (torch.from_numpy(example),),
                dynamic_shapes=({0: torch.export.Dim.AUTO},),
                opset_version=OPSET,
                dynamo=True,
                optimize=True,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        raise BadInput(f"torch.onnx.export cannot convert the script's play ({first_cause(error)})") from error
    assert program is not None
    ClearMetadataAndDocStringPass()(program.model)  # each node has a stack trace, with this machine's paths
    return graph.include(program.model_proto, inputs)
