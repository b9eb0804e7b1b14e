"""With many environments, the defaults leave enough steps of each in the buffer for the Q-values to stay bounded."""

from pathlib import Path

import pytest
from harness import alone, record, resume, scalars, script

from cleanrl_scripts.runtime.flags.command_line import parse_command_line

pytestmark = pytest.mark.usefixtures("cwd")


def train(name, flags):
    return script(name).main(*parse_command_line(script(name).Args, f"{flags} --eval-episodes 0".split()))


def history(folder):
    config = record(folder)["config"]
    return config["learning_starts"], config["buffer_size"]


@pytest.mark.parametrize(
    ("name", "flags", "expected", "warned"),
    [
        ("dqn", "--num-envs 500", (10_000, 10_000), False),
        ("dqn", "--num-envs 600", (12_000, 12_000), False),
        ("dqn", "--num-envs 600 --learning-starts 10000", (10_000, 12_000), True),
        ("dqn", "--num-envs 600 --buffer-size 5000", (12_000, 5_000), True),
        ("dqn", "--num-envs 8 --learning-starts 8", (8, 10_000), False),
        ("dqn", "--num-envs 600 --preset tuned", (12_000, 200_000), False),
        ("dqn", "--num-envs 600 --preset tuned --learning-starts 1000", (1_000, 200_000), True),
        ("dqn", "--num-envs 600 --preset mine.toml", (1_000, 12_000), True),
        ("sac_continuous", "--num-envs 300 --env-id Pendulum-v1", (6_000, 1_000_000), False),
    ],
)
def test_only_defaults_that_are_too_low_rise(name, flags, expected, warned, capsys):
    Path("mine.toml").write_text("learning-starts = 1000")
    assert history(train(name, f"{flags} --total-timesteps 10")) == expected
    assert ("in the buffer; raise --" in capsys.readouterr().err) == warned


@pytest.mark.usefixtures("lone_run")
@pytest.mark.parametrize("name", ["dqn", "dqn_jax"])
@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ({"num_envs": 8}, (10_000, 10_000)),
        ({"num_envs": 600}, (12_000, 12_000)),
        ({"num_envs": 600, "buffer_size": 5000}, (12_000, 5_000)),
    ],
)
def test_the_defaults_rise_in_a_script_that_runs_alone(name, flags, expected):
    module = alone(name)
    assert history(module.main(module.Args(total_timesteps=10, **flags))) == expected


def test_a_resumed_run_keeps_the_raised_values():
    folder = train("dqn", "--num-envs 600 --total-timesteps 600 --keep-checkpoint")
    assert history(resume("dqn", folder, total_timesteps=1200)) == (12_000, 12_000)


@pytest.mark.slow
def test_q_values_stay_near_the_greatest_return_with_thousands_of_environments():
    """No discounted return of CartPole is above 100. With two steps of each environment, Q passes 5,000."""
    q_values = scalars(train("dqn_jax", "--num-envs 4096 --total-timesteps 110000"))["losses/q_values"]
    assert 10 < max(value for _, value in q_values) < 200
