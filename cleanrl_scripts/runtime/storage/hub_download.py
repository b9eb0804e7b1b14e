"""Downloads a model that is named as hf://USER/REPO."""

import os
import re
from pathlib import Path
from types import ModuleType

from ..errors import BadInput, explaining
from .formats import CRITICS, MODEL

PREFIX = "hf://"
SOURCE = re.compile(r"hf://([\w.-]+/[\w.-]+)(?:/([\w.-]+\.safetensors))?/?")


def is_on_hub(source: object) -> bool:
    return str(source).startswith(PREFIX)


def client() -> ModuleType:
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    with explaining("the Hugging Face Hub needs `pip install huggingface_hub`"):
        import huggingface_hub

    return huggingface_hub


def download(source: str) -> Path:
    """The model in the client's cache, beside its critics and its script, which is only named in a refusal."""
    match = SOURCE.fullmatch(source)
    if match is None:
        raise BadInput(f"a model on the Hub is named hf://USER/REPO or hf://USER/REPO/FILE.safetensors, not {source}")
    hub, name = client(), match[2] or MODEL
    with explaining(f"cannot download {source}"):
        return Path(hub.snapshot_download(match[1], allow_patterns=[name, CRITICS, "*.py"]), name)
