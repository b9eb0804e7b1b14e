"""Writes the model card: the score, and the commands that evaluate and retrain the model."""

import re
import shlex
from typing import Any

import numpy as np

from ..algorithm import Algorithm, words_for
from ..flags.config import default_flags, to_json
from ..flags.definitions import RunFlags
from ..flags.secrets import HIDDEN
from ..storage.hub_download import client
from ..storage.signatures import flags_with_code

# Flags that say nothing of how to train the model again.
NOT_FOR_RETRAINING = {"exp_name", "tags", "cuda", "compress_frames", "gpu_buffer"}
NOT_FOR_RETRAINING |= default_flags(RunFlags).keys() - {"eval_frequency", "stop_at_return", "init_from"}


def block(text: str, language: str) -> str:
    """A fence that nothing in `text` can close. All of a user's text stands in such blocks, and so stays text."""
    fence = "`" * max(3, *(len(run) + 1 for run in re.findall("`*", text)))
    return f"{fence}{language}\n{text}\n{fence}"


def command(script: str, flags: dict[str, Any]) -> str:
    return shlex.join(["python", script, *words_for(flags)])


def card_for(algorithm: Algorithm, record: dict[str, Any], repo: str, script: str, has_video: bool) -> str:
    """`record` is the public one, and `script` the name of the script's copy."""
    config, returns = record["config"], record.get("eval_returns")
    defaults = {name: to_json(value) for name, value in default_flags(algorithm.flags).items()}
    changed = {name: config[name] for name, value in defaults.items() if config.get(name, value) != value}
    retraining = {"env_id": config["env_id"]} | {
        name: changed[name] for name in changed if name not in NOT_FOR_RETRAINING
    }
    playing = {"eval": f"hf://{repo}"} | flags_with_code(config["env_id"], config["wrappers"])
    playing |= {"env_kwargs": config["env_kwargs"]} if HIDDEN in config["env_kwargs"] else {}
    score = "not evaluated"
    if returns:
        score = f"{np.mean(returns):.1f} ± {np.std(returns):.1f} (mean ± standard deviation of {len(returns)} episodes)"
    facts = {"environment": config["env_id"], "script": script, "steps": f"{record['global_step']:,}", "return": score}
    tags = ["reinforcement-learning", "deep-reinforcement-learning", algorithm.framework.libraries[0]]
    metadata = client().ModelCardData(library_name="cleanrl-scripts", pipeline_tag="reinforcement-learning", tags=tags)
    parts = [
        f"---\n{metadata.to_yaml()}\n---",
        "# A policy trained with cleanrl-scripts",
        block("\n".join(f"{name}: {value}" for name, value in facts.items()), "text"),
        *["[Watch it play](replay.mp4)."] * has_video,
        "## Play it",
        "With cleanrl-scripts and its `hub` extra installed, download the script and read it. Then:",
        block(shlex.join(["hf", "download", repo, script, "--local-dir", "."]) + "\n" + command(script, playing), "sh"),
        "## Train it again",
        block(command(script, retraining), "sh"),
        f"`run.json` has every setting. What was withheld stands as `{HIDDEN}`, and a path as its last name.",
    ]
    return "\n\n".join(parts) + "\n"
