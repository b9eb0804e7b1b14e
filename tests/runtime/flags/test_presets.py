"""--preset: ours by name, and files as people write them."""

import json
import shlex
import sys
from pathlib import Path

import pytest
from harness import ALL, NUMPY, exits, record, resume, script, tiny_flags, train
from made_up_runs import call

from benchmark import sweep
from benchmark.launch.presets import values_in, write_preset
from cleanrl_scripts.runtime.flags.command_line import parse_command_line
from cleanrl_scripts.runtime.flags.preset_files import PRESETS, with_preset
from cleanrl_scripts.runtime.flags.ranges import check_flags

pytestmark = pytest.mark.usefixtures("cwd")
OURS = [path.relative_to(PRESETS).with_suffix("").parts for path in sorted(PRESETS.rglob("*.toml"))]
TEXT = """# Réglages
learning_rate = 3e-3
hidden-sizes = [8, 4]
total-timesteps = 1.2e2
buffer-size = "1e3"
save-model = false
no-cuda = true
normalize-observations = true
max-grad-norm = "None"
loss = "huber"
env-kwargs = { lengths = [3], truncate = true }
wrappers = ['gymnasium.wrappers:TimeLimit={"max_episode_steps": 2}']
"""
WORDS = """--learning-rate 3e-3 --hidden-sizes 8 4 --total-timesteps 120 --buffer-size 1000 --no-save-model --no-cuda
--normalize-observations --max-grad-norm None --loss huber --env-kwargs '{"lengths": [3], "truncate": true}'
--wrappers 'gymnasium.wrappers:TimeLimit={"max_episode_steps": 2}' --preset mine.toml"""


def flags_from(words, name="dqn"):
    return with_preset(*parse_command_line(script(name).Args, shlex.split(words)), name)[0]


@pytest.mark.parametrize("parts", OURS, ids="/".join)
def test_each_of_ours_is_accepted_by_its_script_and_its_twin(parts):
    name, preset, *task = parts
    for twin in [name, *[f"{name}_jax"] * (f"{name}_jax" in ALL)]:
        args = flags_from(f"--preset {preset} {'--env-id ' * len(task)}{''.join(task)}", twin)
        assert check_flags(args, script(twin).runtime.algorithm().ranges) != script(twin).Args(preset=preset)
        assert not task or args.num_envs >= 8


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
def test_a_file_gives_what_the_command_line_would(encoding, newline):
    Path("mine.toml").write_text(TEXT, encoding, newline=newline)
    assert flags_from("--preset mine.toml") == parse_command_line(script("dqn").Args, shlex.split(WORDS))[0]


def test_a_command_that_is_written_as_a_preset_reads_the_same():
    write_preset(Path("mine.toml"), values_in(shlex.split(f"--cuda --loss=mse --runs-dir x {WORDS}")))
    assert flags_from("--preset mine.toml") == parse_command_line(script("dqn").Args, shlex.split(WORDS))[0]


def test_the_command_line_wins_also_with_a_default_and_derived_flags_follow_the_preset():
    args = flags_from("--preset c51 --noisy --n-atoms 51 --gamma 0.5", "rainbow")
    assert (args.noisy, args.n_atoms, args.gamma, args.dueling) == (True, 51, 0.5, False)
    Path("game.toml").write_text("noisy = false")
    assert flags_from("--preset game.toml", "rainbow_atari").start_e == 1


def test_a_run_stores_its_flags_without_their_secrets_and_never_reads_the_file_again(capsys):
    Path("mine.toml").write_text("gamma = 0.5")
    folder = train("dqn", preset="mine.toml")
    Path("mine.toml").write_text("gamma = 0.1\nenv-kwargs = { password = 'FAKE1' }")
    assert record(resume("dqn", folder, total_timesteps=240))["config"]["gamma"] == 0.5
    err = exits(2, capsys, script("dqn").main, script("dqn").Args(preset="mine.toml"))
    assert "check --env-kwargs" in err and "FAKE1" not in err


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("learning_rat = 1", "unknown key learning_rat; the nearest flag is --learning-rate"),
        ("n_timesteps = 1", "the nearest flag is --total-timesteps"),
        ("resume = 'x'", "unknown key resume"),
        ("batch-size = 1.5", "a value for batch_size"),
        ("gamma = true", "a value for gamma"),
        ("cuda = 'perhaps'", "a value for cuda"),
        ("gamma = 2", "--gamma must be from 0 to 1"),
        ("gamma: 0.9", "line 1"),
        ("batch-size = 1\nbatch_size = 2", "a flag twice"),
        ('runs-dir = "C:\\new"', "in single quotes"),
        ("gradient_steps = -1", "pass --train-frequency 1 --gradient-steps 1"),
    ],
)
def test_a_faulty_file_is_refused_with_its_cause(text, words, capsys):
    Path("mine.toml").write_text(text)
    assert words in exits(2, capsys, script("dqn").main, script("dqn").Args(preset="mine.toml"))


@pytest.mark.parametrize(
    ("preset", "words"),
    [("tuned", "it has them for Acrobot-v1, CartPole-v1"), ("c51", "(it has tuned)"), ("lost.toml", "No such file")],
)
def test_a_preset_that_does_not_exist_is_refused_with_those_that_do(preset, words, capsys):
    assert words in exits(2, capsys, train, "dqn", preset=preset)


@pytest.mark.slow
def test_a_sweep_makes_new_runs_when_the_files_content_changes():
    def run(text):
        flags = tiny_flags(NUMPY)
        write_preset(Path("mine.toml"), {name: flags[name] for name in flags if name not in ("env_id", "batch_size")})
        Path("mine.toml").write_text(Path("mine.toml").read_text() + text)
        command = shlex.join([sys.executable, script(NUMPY).__file__, "--preset", "mine.toml"])
        return call(sweep.main, "--command", command, "--env-ids", "toy_envs:Toy-v0", "--num-seeds", "1").out

    assert "1 to start" in run("batch-size = 5") and "1 finished already" in run("batch-size = 5  # a comment")
    assert "1 to start" in run("batch-size = 6")
    assert {json.loads(path.read_text())["config"]["batch_size"] for path in Path().glob("runs/*/run.json")} == {5, 6}
