"""A file never chooses what code runs: someone else's run imports only what the command line names."""

import json
import os
import shutil
import stat
import sys
from pathlib import Path

import gymnasium as gym
import pytest
from harness import exits, only_run, record, resume, script, train
from stored_runs import contents, printed_command, returns_of, run_words

pytestmark = pytest.mark.usefixtures("cwd")
HELPER = """
import gymnasium as gym

if "Env-v0" not in gym.registry:
    gym.register("Env-v0", "gymnasium.envs.classic_control:CartPoleEnv", max_episode_steps=20)


def wrap(env):
    return env
"""
NAMING = {
    "wrapper": {"env_id": "CartPole-v1", "wrappers": ("shared.helper:wrap",)},
    "environment": {"env_id": "shared.helper:Env-v0"},
    "both": {"env_id": "shared.helper:Env-v0", "wrappers": ("shared.helper:wrap",)},
}
OPENING = {"eval": {}, "resume": {"total_timesteps": 240}}


def forget_helper():
    gym.registry.pop("Env-v0", None)
    for module in ("shared", "shared.helper"):
        sys.modules.pop(module, None)


@pytest.fixture(autouse=True)
def become(cwd, monkeypatch):
    """Switches to another user, who has imported nothing."""

    def become(user):
        monkeypatch.setenv("XDG_CONFIG_HOME", str(cwd / user))
        forget_helper()

    Path("shared").mkdir()
    Path("shared/helper.py").write_text(HELPER)
    monkeypatch.syspath_prepend(cwd)
    become("author")
    yield become
    forget_helper()


def open_run(how, folder, **flags):
    return script("dqn").main(script("dqn").Args(**{how: str(folder)}, **OPENING[how] | flags))


@pytest.mark.parametrize("how", OPENING)
@pytest.mark.parametrize("named", NAMING)
def test_a_strangers_modules_are_imported_only_by_the_command_that_names_them(named, how, become, capsys):
    folder = train("dqn", **NAMING[named])
    become("reader")
    before = contents(folder)
    refusal = exits(2, capsys, open_run, how, folder)
    assert "shared" not in sys.modules and contents(folder) == before

    run_words(script("dqn"), printed_command(refusal))
    assert "shared.helper" in sys.modules
    assert record(folder)["global_step"] == OPENING[how].get("total_timesteps", 200)
    assert returns_of(script("dqn"), folder, capsys) == record(folder)["eval_returns"]  # once is enough
    assert record(resume("dqn", folder, total_timesteps=280))["global_step"] == 280


@pytest.mark.parametrize("how", OPENING)
def test_your_own_run_opens_with_no_more_flags_wherever_it_is_moved(how):
    folder = train("dqn", **NAMING["both"]).rename("moved")
    forget_helper()
    assert open_run(how, folder) == folder and "shared.helper" in sys.modules


@pytest.mark.parametrize("how", OPENING)
def test_a_strangers_run_that_names_no_module_opens(how, become):
    folder = train("dqn", env_id="CartPole-v1")
    become("reader")
    assert open_run(how, folder) == folder


def test_naming_one_module_does_not_let_in_another(become, capsys):
    folder = train("dqn", **NAMING["both"])
    become("reader")
    assert "shared.helper:wrap" in exits(2, capsys, open_run, "eval", folder, env_id="shared.helper:Env-v0")
    assert "shared" not in sys.modules


def test_playing_a_strangers_model_elsewhere_does_not_trust_its_modules(become, capsys):
    folder = train("dqn", **NAMING["environment"])
    become("reader")
    returns_of(script("dqn"), folder, capsys, env_id="CartPole-v1")
    train("dqn", env_id="CartPole-v1", init_from=str(folder))
    script("dqn").load_policy(folder, gym.make("CartPole-v1"))
    assert "not signed with your key" in exits(2, capsys, open_run, "eval", folder)
    assert "shared" not in sys.modules


@pytest.mark.parametrize("change", NAMING.values(), ids=NAMING)
def test_your_own_run_is_a_strangers_once_someone_has_added_a_module_to_it(change, capsys):
    folder = train("dqn", env_id="CartPole-v1")
    stored = record(folder)
    (folder / "run.json").write_text(json.dumps(stored | {"config": stored["config"] | change}))
    assert "not signed with your key" in exits(2, capsys, open_run, "resume", folder)
    assert "shared" not in sys.modules


def test_the_key_is_private_and_in_no_run(cwd):
    folder, key = train("dqn"), cwd / "author" / "cleanrl-scripts" / "key"
    assert stat.S_IMODE(os.stat(key).st_mode) == 0o600
    for spelling in (key.read_bytes(), key.read_bytes().hex().encode()):
        assert not any(spelling in content for content in contents(folder).values())


def test_without_a_home_for_a_key_the_printed_command_still_resumes(cwd, capsys):
    shutil.rmtree("author", ignore_errors=True)
    Path("author").write_text("a file, so that no folder can be made here")
    message = exits(143, capsys, train, "dqn", {"fault": "SIGTERM", "fault_at": 30})
    run_words(script("dqn"), printed_command(message))
    assert record(only_run())["status"] == "finished"
