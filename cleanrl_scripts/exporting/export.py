"""Exports a model, and checks the result against `load_policy` before it is written."""

import os
from contextlib import ExitStack
from pathlib import Path

from ..runtime.errors import BadInput, explaining
from ..runtime.flags.secrets import scrub_error
from .load_model import ExportRequest, ModelLoader
from .onnx_checker import check_actions, check_bounds, play
from .policy_graph import policy_model


def export(request: ExportRequest) -> dict[str, str]:
    """Returns a description of each input and of the output. Every error leaves without its secrets."""
    output = request.output
    if output.is_dir() or not output.parent.is_dir() or output.suffix != ".onnx":
        raise BadInput(f"--output must be a file ending in .onnx, in a folder that exists, not {output}")
    texts = [request.flags.get("env_kwargs", "{}"), *request.flags.get("wrappers", ())]
    try:
        with ExitStack() as stack:
            stack.callback(os.chdir, Path.cwd())  # an environment may leave it
            loaded = ModelLoader(request, stack, texts).open()
            check_bounds(loaded.policy)
            steps = play(loaded.env, loaded.policy)
            model, facts = policy_model(loaded)
            check_actions(model, steps, loaded.policy)
    except BaseException as error:
        scrub_error(error, texts)
        raise
    with explaining(f"cannot write {output}"):
        output.write_bytes(model.SerializeToString())
    return facts
