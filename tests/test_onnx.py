"""An exported policy acts in onnxruntime as `load_policy` does, or is refused."""

import json
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
from harness import ALL, CONTINUOUS, PIXEL, each, edited, script, tiny_args, tiny_flags, train

from cleanrl_scripts import export_onnx
from cleanrl_scripts.exporting import networks, origin

pytestmark = pytest.mark.usefixtures("cwd")


def export(run):
    return export_onnx.main([str(run), "--output", "policy.onnx"])


def session_of(run):
    assert export(run) == 0
    return onnxruntime.InferenceSession("policy.onnx")


def scramble(name, monkeypatch):
    """In place of training: weights with which the action depends on the observation."""
    framework, rng = script(name).runtime.framework, np.random.default_rng(0)

    def loop(args, envs, agent, buffer, run):
        weights = framework.weights(agent)
        for key, array in weights.items():
            if key != "support":
                noise = rng.normal(0, array.std() * 2 if array.ndim > 1 else 0.01, array.shape)
                if (array == 1).all():  # a LayerNorm's scales
                    noise = rng.normal(1, 0.3, array.shape)
                weights[key] = noise.astype(np.float32)
        framework.load_weights(agent, weights)

    monkeypatch.setattr(script(name), "train", loop)


@each(ALL)
def test_every_script_is_exported(name, monkeypatch, capsys):
    scramble(name, monkeypatch)
    toy = {
        "observation": [40, 44, 3] if name in PIXEL else "matrix",
        "action": "box64" if name in CONTINUOUS else "offset",
    }
    flags = {"screen_size": (44, 52), "grayscale": name == "rainbow_atari", "frame_stack": 2} if name in PIXEL else {}
    folder, env = train(name, toy, eval_episodes=0, **flags), script(name).make_eval_env(tiny_args(name, toy, **flags))
    session, policy, rng = session_of(folder), script(name).load_policy(folder, env), np.random.default_rng(0)
    shape = (100, *env.observation_space.shape)
    if name in PIXEL:
        observations = (rng.random(shape) < rng.random((100, shape[1], *[1] * (len(shape) - 2))) ** 3).astype(
            np.uint8
        ) * 255
    else:
        observations = rng.normal(size=shape).astype(np.float32).round()
    expected = np.array([policy(observation) for observation in observations])
    (actions,) = session.run(["action"], {"observation": observations})
    assert len(np.unique(expected)) > 1
    assert actions.dtype == expected.dtype and actions == pytest.approx(expected, abs=1e-4)
    description = session.get_modelmeta().custom_metadata_map["observation"]
    assert description in capsys.readouterr().out and f"(batch, {shape[1]}, " in description


def test_normalisation_and_bounds_are_in_the_graph():
    task = {"env_id": "odd_envs:Gauge-v0", "env_kwargs": '{"action": "box"}'}
    folder, env = train("sac_continuous", **task, normalize_observations=True), gym.make(task["env_id"], action="box")
    session, policy = session_of(folder), script("sac_continuous").load_policy(folder, env)
    for size in (1, 100):
        observations = np.float32([env.reset(seed=seed)[0] * (1 + seed // 90) for seed in range(size)])
        (actions,) = session.run(None, {"observation": observations})
        assert actions == pytest.approx(np.array([policy(observation) for observation in observations]), abs=1e-5)
        assert all(map(env.action_space.contains, actions))


@each(["rainbow", "rainbow_atari"])
def test_rainbow_without_its_parts_is_exported(name, monkeypatch):
    scramble(name, monkeypatch)
    assert export(train(name, noisy=False, dueling=False, double_q=False, eval_episodes=0)) == 0


def test_a_run_with_masks_takes_one():
    session = session_of(train("rainbow", env_id="odd_envs:Masks-v0", action_masks=True))
    assert session.run(None, {"observation": np.arange(3), "action_mask": np.eye(3, dtype=bool)})[0].tolist() == [
        1,
        2,
        3,
    ]


@pytest.mark.parametrize(
    ("flags", "shape"),
    [
        ({"env_id": "odd_envs:Quirky-v0", "env_kwargs": json.dumps({"action": "multi"})}, ["batch", 3]),
        ({"toy": {"observation": "dict"}}, ["batch"]),
    ],
)
def test_spaces_of_several_parts_are_exported(flags, shape):
    assert session_of(train("dqn", **flags)).get_outputs()[0].shape == shape


@pytest.mark.parametrize(
    ("old", "new", "problem"),
    [
        ("next_q_values.amax(1)", "next_q_values.mean(1)", None),
        ("nn.ReLU(inplace=True)", "nn.LeakyReLU(1e-9)", "differs from ours in make_network"),
        ("class Agent:", "nn.ReLU = nn.ReLU\n\n\nclass Agent:", "differs from ours in nn.ReLU"),
        (
            "class Agent:",
            "def to_env_actions(actions, space):\n    return 1 - actions\n\n\nclass Agent:",
            "in to_env_actions",
        ),
        ('SCRIPT = "dqn"', 'SCRIPT = "mine"', "only the networks of our own scripts"),
    ],
)
def test_an_edited_script_is_exported_only_if_the_edit_is_to_its_learning(old, new, problem, capsys):
    mine = edited("dqn", old, new)
    folder = mine.main(mine.Args(**tiny_flags("dqn")))
    assert (export(folder), Path("policy.onnx").exists()) == ((2, False) if problem else (0, True))
    assert (problem or "") in capsys.readouterr().err
    Path("mine.py").unlink()
    assert export((folder / "model.safetensors").rename("alone")) == 2  # without its script's copy


def test_a_graph_that_acts_otherwise_is_not_written(monkeypatch, capsys):
    dense = networks.dense
    monkeypatch.setattr(networks, "dense", lambda graph, *rest: graph("Neg", dense(graph, *rest)))
    assert (export(train("dqn")), Path("policy.onnx").exists()) == (2, False)
    assert "does not act as the policy" in capsys.readouterr().err


def test_a_missing_package_is_named(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    assert export("anything") == 2
    assert 'needs onnxruntime: pip install "cleanrl-scripts[onnx]"' in capsys.readouterr().err


def test_our_own_script_edited_in_place_is_not_exported(monkeypatch, cwd, capsys):
    folder = train("dqn")
    Path("dqn.py").write_text((origin.SHORT / "dqn.py").read_text().replace("nn.ReLU(inplace=True)", "nn.Tanh()"))
    monkeypatch.setattr(origin, "SHORT", cwd)
    assert export(folder) == 2
    assert "has been edited in how it acts" in capsys.readouterr().err
