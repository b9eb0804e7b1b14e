"""Atari for 10 million steps and MuJoCo for 1 million, with default flags, 8 environments and 3 seeds.

Each Atari run needs 8 GB of memory, and is meant for a GPU. The --slurm flags send the runs to a cluster.
"""

import statistics
from collections.abc import Iterable, Sequence

import numpy as np

from ..common import atari_ids
from ..common.table_formats import Table
from .study import Arm, Study, mean_and_std, run_recipe

ATARI_57 = atari_ids.RANDOM_AND_HUMAN

# From CleanRL, with 1 environment and 3 seeds, and on the v4 MuJoCo tasks. Our score is a mean over the last tenth of a
# run. So for Breakout, these are the level of CleanRL's plot and the final scores in its pull request 370. The table in
# its documentation, which has the other tasks, names no averaging window, and gives Breakout up to 378.
CLEANRL = {
    "dqn_atari": {"Pong-v5": "20.25 ± 0.41", "Breakout-v5": "about 355", "BeamRider-v5": "6673 ± 1434"},
    "dqn_atari_jax": {"Pong-v5": "20.43 ± 0.34", "Breakout-v5": "355 to 366", "BeamRider-v5": "5938 ± 956"},
    "sac_continuous": {"HalfCheetah-v5": "9635 ± 1424", "Walker2d-v5": "3591 ± 911", "Hopper-v5": "2310 ± 343"},
}


def arms_for(scripts: Iterable[str], env_ids: Iterable[str]) -> list[Arm]:
    return [Arm(script, f"cleanrl_scripts.{script}", dict.fromkeys(env_ids, "--num-envs 8"), 3) for script in scripts]


PARTS = {
    "atari": arms_for(["dqn_atari", "dqn_atari_jax", "rainbow_atari"], CLEANRL["dqn_atari"]),
    "atari57": arms_for(["dqn_atari", "rainbow_atari"], ATARI_57),
    "mujoco": arms_for(["sac_continuous", "sac_continuous_jax"], CLEANRL["sac_continuous"]),
}


def human_normalised(env_id: str, scores: Sequence[float]) -> np.ndarray:
    """0 is random play, and 1 is the human tester."""
    random, human = ATARI_57[env_id]
    return (np.array(scores) - random) / (human - random)


def aggregate_table(scores: dict[str, dict[str, list[float]]]) -> Table:
    from ..stats.aggregates import aggregate  # needs the packages of the `reports` extra

    rows = []
    for script, by_game in scores.items():
        strata = [human_normalised(env_id, values) for env_id, values in by_game.items()]
        means, (iqm, interval) = [float(stratum.mean()) for stratum in strata], aggregate("IQM", strata, 2000)
        span = " ({:.0%} to {:.0%})".format(*interval) if interval else ""
        averages = [f"{average(means):.0%}" for average in (statistics.median, statistics.fmean)]
        rows.append([script, f"{iqm:.0%}{span}", *averages, f"{sum(mean >= 1 for mean in means)} of {len(means)}"])
    return Table("Human-normalised scores", ["Script", "Interquartile mean", "Median", "Mean", "Above human"], rows)


def tabulate(study: Study, arms: list[Arm]) -> list[Table]:
    env_ids = list(arms[0].flags)
    study.report("curves", arms, env_ids)
    scores = {arm.name: {env: [result.score for result in study.results(arm, env)] for env in env_ids} for arm in arms}
    rows = [
        [env_id, script, mean_and_std(scores[script][env_id]), CLEANRL.get(script, {}).get(env_id, "")]
        for env_id in env_ids
        for script in scores
    ]
    returns = Table("Training returns", ["Task", "Script", "Return", "CleanRL"], rows)
    return [aggregate_table(scores), returns] if env_ids == list(ATARI_57) else [returns]


def main(argv: Sequence[str] | None = None) -> None:
    run_recipe("full-length", __doc__, PARTS, tabulate, argv)


if __name__ == "__main__":
    main()
