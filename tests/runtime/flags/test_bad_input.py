"""Bad input exits with 2 before training, names its cause, and leaves no run folder."""

import sys
from pathlib import Path

import gymnasium as gym
import pytest
from harness import ATARI, DQN, FRAMEWORKS, RAINBOW, REPLAYING, SAC, each, edited, exits, script, train
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

from cleanrl_scripts.runtime.storage.formats import FORMAT

ONE, IMAGES = ["dqn"], ["dqn_atari"]
CASES = [
    (ONE, {"num_envs": 0}, "--num-envs must be 1 or more, not 0"),
    (ONE, {"gamma": 1.5}, "--gamma must be from 0 to 1"),
    (ONE, {"tau": float("nan")}, "--tau"),
    (ONE, {"seed": -1}, "--seed"),
    (ONE, {"train_frequency": 0}, "--train-frequency"),
    (ONE, {"checkpoint_seconds": -1}, "--checkpoint-seconds"),
    (REPLAYING, {"buffer_size": 3}, "--buffer-size must be"),
    (ONE, {"buffer_size": 10**13}, "memory; lower --buffer-size"),
    (ONE, {"buffer_size": 10**30}, "memory; lower --buffer-size"),
    (ONE, {"env_kwargs": "[1]"}, "--env-kwargs must be a JSON object"),
    (ONE, {"env_kwargs": "{'a': 1}"}, "--env-kwargs must be a JSON object"),
    (ONE, {"env_kwargs": '{"colour": 1}'}, "unexpected keyword argument 'colour'"),
    (ONE, {"env_id": "Nothing-v0"}, "cannot make Nothing-v0"),
    (ONE, {"env_id": "nowhere:Env-v0"}, "No module named 'nowhere'"),
    (ONE, {"runs_dir": __file__}, "--runs-dir"),
    (ONE, {"resume": "nowhere"}, "cannot use nowhere as a run folder"),
    (ONE, {"eval": "nowhere"}, "cannot use nowhere as a model"),
    (ONE, {"eval": "a", "resume": "b"}, "exclude each other"),
    (["dqn"], {"track": True, "tags": ("x" * 65,)}, "--track needs"),
    (["dqn"], {"hidden_sizes": (10**6, 10**7)}, "--hidden-sizes must be at most"),
    (ONE, {"hidden_sizes": (8, 0)}, "--hidden-sizes"),
    (ONE, {"toy": {"observation": "sequence"}}, "cannot flatten the observations, Sequence"),
    (ONE, {"toy": {"observation": [32, 32, 3]}}, "_atari"),
    (ONE, {"env_id": "Breakout-v5"}, "_atari"),
    (ONE, {"env_id": "ale_py:ALE/Pong-v5"}, "_atari"),
    (ONE, {"env_id": "toy_envs:Unrenderable-v0", "toy": {"reward": 1}, "capture_video": True}, "--capture-video"),
    (IMAGES, {"env_id": "CartPole-v1"}, "needs images"),
    (IMAGES, {"env_id": "Breakout-v4"}, "use Game-v5"),
    (IMAGES, {"env_id": "Breakout-v5", "env_kwargs": '{"episodic_life": true}'}, "--env-kwargs"),
    (ATARI, {"screen_size": (2, 84)}, "--screen-size (2, 84) is too small"),
    (IMAGES, {"frame_stack": 0}, "--frame-stack"),
    (["dqn", "dqn_jax", "rainbow"], {"toy": {"action": "box"}}, "not Box(-1.0, 1.0, (1,), float32); use sac"),
    (DQN + RAINBOW, {"max_grad_norm": -1.0}, "--max-grad-norm"),
    (RAINBOW, {"num_envs": 8, "learning_starts": 23}, "--n-step times --num-envs, which is 24"),
    (RAINBOW, {"v_min": 5.0, "v_max": 5.0}, "--v-min must be below --v-max"),
    (ATARI, {"toy": {"action": "box"}}, "needs Discrete actions, not Box(-1.0, 1.0, (1,), float32)"),
    (RAINBOW, {"n_atoms": 1}, "--n-atoms"),
    (SAC, {"toy": {"action": "discrete"}}, "not Discrete(2); use dqn"),
    (SAC, {"toy": {"action": "infinite"}}, "finite action bounds, not Box(-inf, inf"),
    (["rainbow"], {"hidden_sizes": ()}, "--hidden-sizes needs at least one size"),
    (ONE, {"num_envs": 10**6}, "--num-envs must be at most 16,384, not 1000000"),
    (ONE, {"batch_size": 10**9}, "--batch-size must be at most"),
    (ONE, {"loss": "Huber"}, "--loss must be one of ('mse', 'huber'), not 'Huber'"),
    (ONE, {"seed": "1"}, "--seed must be a number, not the text '1'"),
    (ONE, {"track": "False"}, "--track must be True or False"),
    (ONE, {"tags": "first"}, "--tags takes several values; in a program, give it a tuple such as ('first',)"),
    (ONE, {"hidden_sizes": 64}, "--hidden-sizes takes several values"),
    (ONE, {"hidden_sizes": (8, 8.5)}, "--hidden-sizes must be a whole number"),
    (ONE, {"wrappers": "gymnasium.wrappers:ClipReward"}, "--wrappers takes several names"),
    (ONE, {"wrappers": (gym.wrappers.ClipReward,)}, "--wrappers takes several names"),
    (ONE, {"env_kwargs": {"lengths": [3]}}, "--env-kwargs must be a JSON object"),
    (ONE, {"total_timesteps": 100.5}, "--total-timesteps must be a whole number"),
    (IMAGES, {"batch_size": 10**6, "screen_size": (999, 999)}, "memory; lower --batch-size"),
    (IMAGES, {"screen_size": (10**5, 84)}, "--screen-size must be at most"),
    (IMAGES, {"env_id": "Breakout-v5", "env_kwargs": '{"stack_num": 2}'}, "--env-kwargs"),
    (RAINBOW, {"n_atoms": 10**7}, "--n-atoms must be at most 10,000"),
    (["dqn_jax"], {"env_id": "Breakout-v5"}, "use dqn_atari_jax.py"),
    (["rainbow_atari"], {"env_id": "CartPole-v1"}, "use rainbow.py"),
]


@pytest.mark.filterwarnings("ignore:.*render_mode")
@pytest.mark.parametrize(("name", "flags", "message"), [(name, *case) for names, *case in CASES for name in names])
def test_refusal(name, flags, message, capsys, cwd):
    assert message in exits(2, capsys, train, name, **flags)
    assert not list(cwd.glob("runs/*"))


@pytest.mark.parametrize(("flag", "package"), [("track", "wandb"), ("capture_video", "imageio.v2")])
def test_a_missing_optional_package_is_named(flag, package, monkeypatch, capsys, cwd):
    monkeypatch.setitem(sys.modules, package, None)
    assert package.split(".")[0] in exits(2, capsys, train, "dqn", **{flag: True}).split("pip install")[1]
    assert not Path("runs").exists()


@each(FRAMEWORKS)
def test_a_model_that_cannot_be_used_is_refused(name, capsys, cwd):
    model = train(name) / "model.safetensors"
    with safe_open(model, "numpy") as file:
        metadata, arrays = file.metadata(), load_file(model)
    Path("truncated").write_bytes(model.read_bytes()[:-10])
    Path("text").write_text("not a model")
    save_file(arrays, "foreign")
    save_file(arrays, "newer", metadata | {"format": str(FORMAT + 1)})
    save_file(arrays, "other", metadata | {"script": '"ppo"'})
    save_file(dict(list(arrays.items())[1:]), "edited", metadata)
    messages = {"newer": "use a newer script", "other": "ppo.py; use that script", "edited": "do not fit"}
    for path in ("truncated", "text", "foreign", *messages):
        err = exits(2, capsys, script(name).main, script(name).Args(eval=path))
        assert messages.get(path, f"cannot use {path} as a model") in err


@pytest.mark.cpu
@pytest.mark.parametrize(("cuda", "visible", "warns"), [(True, "0", True), (False, "0", False), (True, "", False)])
def test_a_gpu_that_goes_unused_is_pointed_out(cuda, visible, warns, capsys, cwd, monkeypatch):
    (cwd / "nvidia-smi").touch(mode=0o755)
    monkeypatch.setenv("PATH", str(cwd), prepend=":")
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    monkeypatch.delenv("JAX_PLATFORMS")
    train("dqn", cuda=cuda)
    assert ("warning: not using the GPU" in capsys.readouterr().err) == warns


def test_a_run_that_cannot_learn_says_so(capsys, cwd):
    train("dqn", learning_starts=200)
    assert "warning: nothing will be learned" in capsys.readouterr().err


@pytest.mark.parametrize("env_id", ["FetchThrow-v4", "Brakeout-v5"])
def test_an_unknown_id_gets_no_advice_about_atari(env_id, capsys, cwd):
    assert "atari" not in exits(2, capsys, train, "sac_continuous", env_id=env_id).lower()


def test_no_script_is_advised_that_would_refuse_too(capsys, cwd):
    err = exits(2, capsys, train, "dqn", {"observation": [40, 40, 3], "action": "sequence"})
    assert "no script takes images with such Sequence actions" in err and ".py" not in err


@pytest.mark.parametrize("error", [ValueError, TypeError, OSError, ModuleNotFoundError])
def test_a_mistake_in_an_environment_keeps_its_traceback(error, cwd, monkeypatch):
    def broken():
        raise error("a slip")

    monkeypatch.setitem(gym.registry, "Broken-v0", gym.envs.registration.EnvSpec("Broken-v0", broken))
    with pytest.raises(error, match="a slip"):
        train("dqn", env_id="Broken-v0")


def test_a_mistake_in_a_network_keeps_its_traceback(cwd):
    mine = edited("dqn", "int(action_space.n)))", 'int("three")))')
    with pytest.raises(ValueError, match="three") as raised:
        mine.main(mine.Args())
    assert raised.traceback[-1].name == "make_network"


def test_a_caller_can_catch_bad_input_as_an_exception(cwd):
    with pytest.raises(Exception, match="--gamma must be from 0 to 1") as raised:
        train("dqn", gamma=2.0)
    assert raised.value.code == 2
