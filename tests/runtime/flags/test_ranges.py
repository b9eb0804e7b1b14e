"""Each flag of each script is held to its range."""

import math
import re
from dataclasses import fields, replace

import pytest
from harness import ALL, each, edited, exits, record, script, tiny_flags

from cleanrl_scripts.runtime.errors import BadInput, as_flag
from cleanrl_scripts.runtime.flags.ranges import check_flags

NOT_FINITE = [math.inf, -math.inf, math.nan]
# Flags, values at the ends of their range, and values just outside it.
RANGES = [
    ("num_envs", [1, 16_384], [0, 16_385]),
    ("frame_stack policy_frequency update_epochs", [1, 1_024], [0, 1_025]),
    ("seed learning_starts eval_episodes eval_frequency", [0, 2**32 - 1], [-1, 2**32]),
    ("total_timesteps buffer_size train_frequency gradient_steps target_network_frequency", [1, 10**30], [0]),
    ("eval_max_steps", [None, 1, 10**30], [0]),
    ("batch_size num_steps num_minibatches", [1, 1_048_576], [0, 1_048_577]),
    ("n_step", [1, 10_000], [0, 10_001]),
    ("policy_steps", [None, 1, 1_024], [0, 1_025]),
    ("reward_scale", [1e-4, 1e4], [0.0, -1.0, *NOT_FINITE]),
    ("n_atoms", [2, 10_000], [1, 10_001]),
    ("learning_rate policy_lr q_lr exploration_fraction noisy_std alpha", [0.0, 1e300], [-1e-300, *NOT_FINITE]),
    ("exploration_noise policy_noise noise_clip checkpoint_seconds", [0.0, 1e300], [-1e-300, *NOT_FINITE]),
    ("gamma q_lambda tau start_e end_e demonstration_share", [0.0, 1.0], [-1e-300, 1.000001, *NOT_FINITE]),
    ("prioritized_replay_alpha prioritized_replay_beta", [0.0, 1.0], [-1e-300, 1.000001, *NOT_FINITE]),
    ("prioritized_replay_eps", [1e-300, 1e300], [0.0, *NOT_FINITE]),
    ("max_grad_norm", [None, 1e-300, math.inf], [0.0, -1.0, math.nan]),
    ("hidden_sizes", [(), (1, 16_384)], [(8, 0), (16_385,)]),
    ("actor_sizes", [(), (1, 16_384)], [(8, 0), (16_385,)]),
    ("channels", [(1, 4_096)], [(0,), (4_097,)]),
    ("memory_size", [1, 16_384], [0, 16_385]),
    ("image_features", [2, 16_384], [1, 16_385]),
    ("random_shift", [0.0, 0.5], [-0.1, 0.6]),
    ("relabel_share lr_final_share", [0.0, 1.0], [-1e-300, 1.000001, *NOT_FINITE]),
    ("info_size", [0, 10**30], [-1]),
    ("lr_decay_steps", [1, 10**30], [0]),
    ("screen_size", [(1, 4_096)], [(84, 0), (4_097, 84)]),
]
BY_FLAG = {name: values for names, *values in RANGES for name in names.split()}
BY_FLAG["initial_alpha"] = ([1e-4, 1.0], [0.0, -1.0])
OWN_RANGES = {
    ("pqn", "num_steps"): ([1, 2**20], [-1, 2**20 + 1]),  # 0 chooses
    ("sac_her", "frame_stack"): ([1], [0, 2]),
    ("xqc_continuous", "batch_size"): ([2], [1]),
    ("xqc_continuous", "alpha"): ([1e-300], [0.0]),
}
CHECKED_ELSEWHERE = {"v_min", "v_max", "stop_at_return"}  # each against another flag


@each(ALL)
def test_every_number_is_held_to_its_range(name):
    defaults, ranges = script(name).Args(), script(name).runtime.algorithm().ranges
    numbers = [flag.name for flag in fields(defaults) if {"int", "float"} & set(re.findall(r"\w+", str(flag.type)))]
    assert "gamma" in numbers
    for flag in set(numbers) - CHECKED_ELSEWHERE:
        inside, outside = OWN_RANGES.get((name, flag), BY_FLAG[flag])
        for value in inside:
            assert getattr(check_flags(replace(defaults, **{flag: value}), ranges), flag) == value
        for value in outside:
            with pytest.raises(BadInput, match=f"^{as_flag(flag)} must be"):
                check_flags(replace(defaults, **{flag: value}), ranges)


def test_a_copy_can_widen_a_range_and_give_one_to_a_flag_of_its_own(cwd, capsys):
    mine = edited(
        "dqn",
        *("    track: bool", "    level: int = 3\n    track: bool"),
        *('"actions":', '"ranges": {"level": (1, 5), "tau": (0, 2)}, "actions":'),
    )
    assert record(mine.main(mine.Args(**tiny_flags("dqn", tau=1.5))))["config"]["tau"] == 1.5
    assert "--level must be at most 5, not 6" in exits(2, capsys, mine.main, mine.Args(level=6))


def test_a_rule_on_a_flags_type_goes_before_the_common_one(cwd, capsys):
    rule = 'gamma: Annotated[float, "below 1", lambda value: value < 1] = 0.99'
    mine = edited("dqn", "import json\n", "import json\nfrom typing import Annotated\n", "gamma: float = 0.99", rule)
    assert "--gamma must be below 1, not 1.0" in exits(2, capsys, mine.main, mine.Args(gamma=1.0))
    assert check_flags(mine.Args(gamma=-0.5), {}).gamma == -0.5
