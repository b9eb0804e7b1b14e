"""A timed run stops where a report finds its target reached, and the peers get their episodes' ends right."""

import time
from contextlib import ExitStack, closing
from pathlib import Path

import numpy as np
import pytest
from harness import record, scalars
from made_up_runs import call

from benchmark import race
from benchmark.racing import timed_run
from benchmark.racing.episode_monitor import EpisodeMonitor
from benchmark.reading.filters import RETURN
from benchmark.reading.local_runs import read_run
from benchmark.reading.run_scores import Result
from benchmark.reading.score_kinds import Score
from cleanrl_scripts.runtime.loggers.tensorboard_logger import TensorBoardLogger

pytestmark = pytest.mark.usefixtures("cwd")


def make_monitor(stack, num_envs, target=np.inf, seconds=np.inf):
    (events := TensorBoardLogger()).open(Path(), 0, [], stack)
    return EpisodeMonitor(events, num_envs, target, time.monotonic() + seconds)


@pytest.mark.parametrize(("num_envs", "steps"), [(2, 50), (150, 1)])
def test_the_target_needs_a_full_window_of_episodes(num_envs, steps):
    everyone = np.ones(num_envs, bool)
    with ExitStack() as stack:
        monitor = make_monitor(stack, num_envs, target=3)
        for _ in range(steps):
            assert monitor.continues()
            monitor.see(np.full(num_envs, 3.0), everyone, idle=~everyone)
        assert not monitor.continues()
        assert not make_monitor(stack, num_envs, seconds=0).continues()


def test_a_reset_step_counts_for_nothing():
    steps = [([1, 2], [1, 0], [0, 0]), ([9, 2], [0, 1], [1, 0]), ([5, 9], [1, 0], [0, 1])]
    with ExitStack() as stack:
        monitor = make_monitor(stack, 2)
        for rewards, ended, idle in steps:
            monitor.see(np.array(rewards), np.array(ended, bool), np.array(idle, bool))
    assert scalars(Path())[RETURN] == [(1, 1), (3, 4), (4, 5)]
    assert [length for _, length in scalars(Path())["charts/episodic_length"]] == [1, 2, 1]


@pytest.mark.slow
def test_the_peers_see_final_observations_and_truncations():
    from benchmark.racing.sbx_agents import EnvPoolVecEnv, SharedFlags

    with ExitStack() as stack:
        for env_id, is_truncated in [("HalfCheetah-v5", True), ("Hopper-v5", False)]:
            envs = stack.enter_context(
                closing(EnvPoolVecEnv(SharedFlags(env_id=env_id, num_envs=1), make_monitor(stack, 1)))
            )
            first, ended, steps = envs.reset(), [False], 0
            while not ended[0]:
                observations, _, ended, (info,) = envs.step(np.ones((1, *envs.action_space.shape)))
                steps += 1
            assert (info["TimeLimit.truncated"], steps == 1000) == (is_truncated, is_truncated)
            assert np.abs(observations - first).max() < 0.7 < np.abs(info["terminal_observation"] - first).max()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("agent", "flags"),
    [
        ("sac_continuous", "--preset fast --vectorize envpool --learning-starts 1000"),
        ("sbx-sac", "--learning-starts 1500 --hidden-sizes 8 --batch-size 8"),
        ("sbx-ppo", "--n-steps 32 --hidden-sizes 8"),
    ],
)
def test_a_run_ends_in_the_vector_step_in_which_it_reaches_the_target(agent, flags, monkeypatch):
    monkeypatch.setitem(timed_run.TARGETS, "Hopper-v5", 5)
    assert call(race.main, "--agent", agent, "--num-envs", 16, "--seed", 3, *flags.split()).code == 0
    (folder,) = Path("runs").glob("Hopper-v5__race__3__*")
    result = Result.of(read_run(folder), RETURN, "global_step")
    steps = Score("steps-to-target", {"": 5}).of(result, RETURN, "Hopper-v5")
    assert 1500 < steps <= record(folder)["global_step"] < steps + 16


def test_a_wrong_flag_fails_the_run():
    assert call(race.main, "--agent", "sac_continuous", "--preset", "slow").code == 2
    assert record(next(Path("runs").iterdir()))["status"] == "failed"
