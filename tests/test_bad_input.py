"""Bad input exits with 2 before training, names its cause, and leaves no run folder."""

import sys
from pathlib import Path

import pytest
from harness import ALL, DQN, FLAT, PIXEL, RAINBOW, SAC, each, exits, script, train
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

CASES = [
    (ALL, {"num_envs": 0}, "--num-envs must be 1 or more, not 0"),
    (ALL, {"gamma": 1.5}, "--gamma must be from 0 to 1"),
    (ALL, {"tau": float("nan")}, "--tau"),
    (ALL, {"seed": -1}, "--seed"),
    (ALL, {"train_frequency": 0}, "--train-frequency"),
    (ALL, {"checkpoint_seconds": -1}, "--checkpoint-seconds"),
    (ALL, {"buffer_size": 3}, "--buffer-size must be"),
    (ALL, {"buffer_size": 10**13}, "memory; lower --buffer-size"),
    (ALL, {"buffer_size": 10**30}, "memory; lower --buffer-size"),
    (ALL, {"env_kwargs": "[1]"}, "--env-kwargs must be a JSON object"),
    (ALL, {"env_kwargs": "{'a': 1}"}, "--env-kwargs must be a JSON object"),
    (ALL, {"env_kwargs": '{"colour": 1}'}, "unexpected keyword argument 'colour'"),
    (ALL, {"env_id": "Nothing-v0"}, "cannot make Nothing-v0"),
    (ALL, {"env_id": "nowhere:Env-v0"}, "No module named 'nowhere'"),
    (ALL, {"runs_dir": __file__}, "--runs-dir"),
    (ALL, {"resume": "nowhere"}, "cannot use nowhere as a run folder"),
    (ALL, {"eval": "nowhere"}, "cannot use nowhere as a model"),
    (ALL, {"eval": "a", "resume": "b"}, "exclude each other"),
    (["dqn"], {"track": True, "tags": ("x" * 65,)}, "--track needs"),
    (["dqn"], {"hidden_sizes": (10**6, 10**7)}, "cannot build the networks"),
    (FLAT, {"hidden_sizes": (8, 0)}, "--hidden-sizes"),
    (FLAT, {"toy": {"observation": "sequence"}}, "cannot flatten the observations, Sequence"),
    (FLAT, {"toy": {"observation": [32, 32, 3]}}, "_atari"),
    (FLAT, {"env_id": "Breakout-v5"}, "_atari"),
    (FLAT, {"env_id": "ale_py:ALE/Pong-v5"}, "_atari"),
    (FLAT, {"env_id": "toy_envs:Unrenderable-v0", "toy": {"reward": 1}, "capture_video": True}, "--capture-video"),
    (PIXEL, {"env_id": "CartPole-v1"}, "needs uint8 images"),
    (PIXEL, {"env_id": "Breakout-v4"}, "use Game-v5"),
    (PIXEL, {"env_id": "Breakout-v5", "env_kwargs": '{"episodic_life": true}'}, "--env-kwargs"),
    (PIXEL, {"screen_size": (20, 84)}, "raise --screen-size"),
    (PIXEL, {"frame_stack": 0}, "--frame-stack"),
    (DQN + RAINBOW, {"toy": {"action": "box"}}, "not Box(-1.0, 1.0, (1,), float32); for Box actions use sac"),
    (DQN + RAINBOW, {"max_grad_norm": -1.0}, "--max-grad-norm"),
    (RAINBOW, {"num_envs": 8, "learning_starts": 23}, "--n-step times --num-envs, which is 24"),
    (RAINBOW, {"v_min": 5.0, "v_max": 5.0}, "--v-min must be below --v-max"),
    (RAINBOW, {"n_atoms": 1}, "--n-atoms"),
    (SAC, {"toy": {"action": "discrete"}}, "not Discrete(2); for Discrete actions use dqn"),
    (SAC, {"toy": {"action": "infinite"}}, "finite action bounds, not Box(-inf, inf"),
]


@pytest.mark.filterwarnings("ignore:.*render_mode")
@pytest.mark.parametrize(("name", "flags", "message"), [(name, *case) for names, *case in CASES for name in names])
def test_refusal(name, flags, message, capsys, cwd):
    assert message in exits(2, capsys, train, name, **flags)
    assert not list(cwd.glob("runs/*"))


@each(ALL)
@pytest.mark.parametrize(("flag", "package"), [("track", "wandb"), ("capture_video", "imageio.v2")])
def test_a_missing_optional_package_is_named(name, flag, package, monkeypatch, capsys, cwd):
    monkeypatch.setitem(sys.modules, package, None)
    assert package.split(".")[0] in exits(2, capsys, train, name, **{flag: True}).split("pip install")[1]
    assert not Path("runs").exists()


@each(ALL)
def test_a_model_that_cannot_be_used_is_refused(name, capsys, cwd):
    model = train(name) / "model.safetensors"
    with safe_open(model, "numpy") as file:
        metadata, arrays = file.metadata(), load_file(model)
    Path("truncated").write_bytes(model.read_bytes()[:-10])
    Path("text").write_text("not a model")
    save_file(arrays, "foreign")
    save_file(arrays, "newer", metadata | {"format": "2"})
    save_file(arrays, "other", metadata | {"script": '"ppo"'})
    save_file(dict(list(arrays.items())[1:]), "edited", metadata)
    messages = {"newer": "use a newer script", "other": "ppo.py; use that script", "edited": "do not fit"}
    for path in ("truncated", "text", "foreign", *messages):
        err = exits(2, capsys, script(name).main, script(name).Args(eval=path))
        assert messages.get(path, f"cannot use {path} as a model") in err


@pytest.mark.cpu
@pytest.mark.parametrize("cuda", [True, False])
def test_a_gpu_that_goes_unused_is_pointed_out(cuda, capsys, cwd, monkeypatch):
    (cwd / "nvidia-smi").touch(mode=0o755)
    monkeypatch.setenv("PATH", str(cwd), prepend=":")
    train("dqn", cuda=cuda)
    assert ("warning: not using the GPU" in capsys.readouterr().err) == cuda


def test_a_run_that_cannot_learn_says_so(capsys, cwd):
    train("dqn", learning_starts=200)
    assert "warning: nothing will be learned" in capsys.readouterr().err
