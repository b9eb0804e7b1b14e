"""The names and the format version of a run's files, and defaults for flags that older files lack."""

from collections.abc import Mapping
from typing import Any

FORMAT = 3  # of run.json, the models and the checkpoints
RECORD = "run.json"
MODEL, BEST_MODEL = "model.safetensors", "best_model.safetensors"
CHECKPOINT = "checkpoint.npz"
LEARNER = "learner.npz"  # a checkpoint without its replay buffer, which a finished run keeps
DEMONSTRATIONS = "demonstrations.npz"  # the run's own copy of --demonstrations
CRITICS = "critics.safetensors"  # in an upload: the networks that a model lacks
EVENTS = "events.out.tfevents."  # begins the name of an event file
FINISHED = "finished"  # the folder that keeps a finished run while it is extended

# Flags that some stored runs lack, each with the value that stands for how those runs were made.
AS_MADE: dict[str, Any] = {
    "torch_deterministic": True,
    "wrappers": [],
    "normalize_observations": False,
    "action_masks": False,
    "frame_stack": 1,
    "eval_frequency": 0,
    "stop_at_return": None,
    "init_from": None,
    "fresh_critics": False,
    "vectorize": "auto",
    "allow_missing_final_obs": True,
    "preset": None,
    "demonstrations": None,
    "demonstration_share": 0.5,
}
# A user's script may have a flag of such a name too. So these hold only for runs that have the flag they are under.
AS_MADE_BESIDE: dict[str, dict[str, Any]] = {
    "screen_size": {
        "auto_fire": False,
        "compress_frames": False,
        "bfloat16": False,
        "scale_images": False,
        "terminal_on_life_loss": True,
    },
    "noisy_std": {"noisy": True, "double_q": True, "dueling": True, "cut_returns": False, "noise_only": True},
    "relabel_share": {"initial_alpha": 1.0, "check_relabelling": False},
    "autotune": {"n_step": 1, "reward_scale": 1.0, "policy_steps": None, "rms_norm": False},
    "lr_final_share": {"fit_support": False},
    "random_shift": {"scale_vector": False},
}


def as_made(config: Mapping[str, Any]) -> dict[str, Any]:
    """The flags that a stored run is too old to have, with the values that it was made with."""
    values = AS_MADE | {"score_wrapped_rewards": bool(config.get("wrappers"))}
    for present, flags in AS_MADE_BESIDE.items():
        values |= flags if present in config else {}
    return {name: value for name, value in values.items() if name not in config}
