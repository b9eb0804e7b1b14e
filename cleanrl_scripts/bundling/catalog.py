"""What the bundler knows of the scripts that we ship, and writes into each built one. The runtime knows none of it."""

# The range of each of our flags, as source text, in the types of `runtime.ranges`. A user's script that keeps a flag's
# name and type keeps its range.
RANGES = {
    "int": {
        "num_envs": "at_most(Count, 16_384)",
        "frame_stack": "at_most(Count, 1_024)",
        "seed": "Whole",
        "total_timesteps": "Count",
        "buffer_size": "Count",
        "batch_size": "at_most(Count, 1_048_576)",
        "learning_starts": "Whole",
        "train_frequency": "Count",
        "gradient_steps": "Count",
        "policy_frequency": "at_most(Count, 1_024)",
        "target_network_frequency": "Count",
        **dict.fromkeys(["num_steps", "num_minibatches"], "at_most(Count, 1_048_576)"),
        "update_epochs": "at_most(Count, 1_024)",
        "n_step": "at_most(Count, 10_000)",
        "n_atoms": 'at_most(Annotated[int, "2 or more", lambda value: value >= 2], 10_000)',
    },
    "float": {
        **dict.fromkeys(["learning_rate", "policy_lr", "q_lr", "exploration_fraction", "noisy_std", "alpha"], "Amount"),
        **dict.fromkeys(["exploration_noise", "policy_noise", "noise_clip"], "Amount"),
        **dict.fromkeys(["gamma", "q_lambda", "tau", "start_e", "end_e"], "Share"),
        **dict.fromkeys(["prioritized_replay_alpha", "prioritized_replay_beta"], "Share"),
        "prioritized_replay_eps": "Positive",
    },
    "float | None": {"max_grad_norm": "Limit"},
    "tuple[int, ...]": {"hidden_sizes": "at_most(Sizes, 16_384)"},
    "tuple[int, int]": {"screen_size": "at_most(Sizes, 4_096)"},
}

# Fingerprints of each algorithm's text in earlier releases, for as long as it computes the same. A run that one of
# them began resumes without a warning.
RELEASED = {
    "dqn": ["8ad7dacdb2d7ec0b"],
    "dqn_atari": ["9f7efcb4de928205"],
    "dqn_atari_jax": ["7ca5b4eb9b88ec9a"],
    "dqn_jax": ["aa314faeceaed943"],
    "rainbow": ["ccce244a776c71e3"],
    "rainbow_atari": ["0f3ae6bc0a3c7fcb"],
    "sac_continuous": ["0b24937fe12bc635"],
    "sac_continuous_jax": ["90cd8f7eb10b3a81"],
}


def alternatives(name: str, uses_jax: bool) -> dict[tuple[str, str], str]:
    """The script to advise for each kind of observation and action: the nearest relative of `name`."""
    family = next((family for family in ("rainbow", "pqn") if name.startswith(family) and not uses_jax), "dqn")
    suffix = "_jax.py" if uses_jax else ".py"
    return {
        ("vectors", "Discrete"): family + suffix,
        ("images", "Discrete"): f"{family}_atari{suffix}",
        ("vectors", "Box"): f"sac_continuous{suffix}",
    }
