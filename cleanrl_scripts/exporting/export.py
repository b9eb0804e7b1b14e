"""Exports a model, and checks the result against `load_policy` before it is written."""

from collections.abc import Callable
from contextlib import closing
from copy import deepcopy
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import onnx
import onnxruntime

from ..runtime.actions import choices_of, from_joint, joint_space
from ..runtime.errors import BadInput, explaining
from ..runtime.stored import model_path
from .origin import script_of
from .policy import VALUES, input_of, policy_model

CHECKED = 100  # observations


def play(env: Any, policy: Callable, masked: bool, pixels: bool) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """The graph's inputs and the policy's actions. Half of the steps are random, so that the states differ."""
    space, rng = env.observation_space, np.random.default_rng(0)
    dtype, shape, _ = input_of(space, pixels)
    choices = choices_of(env.action_space) or [getattr(env.action_space, "n", 1)]
    observation, info = env.reset(seed=0)
    env.action_space.seed(0)
    rows = []
    for _ in range(CHECKED):
        mask = np.concatenate([rng.permutation(count) <= rng.integers(count) for count in choices])
        raw = (
            observation
            if isinstance(space, gym.spaces.Box | gym.spaces.Discrete)
            else gym.spaces.flatten(space, observation)
        )
        rows.append((np.array(raw, dtype).reshape(shape), mask, policy(observation, mask if masked else None)))
        if masked:
            action = from_joint(rng.choice(info["action_mask"].nonzero()[0]), env.action_space)
        else:
            action = rows[-1][2] if rng.random() < 0.5 else env.action_space.sample()
        observation, _, terminated, truncated, info = env.step(action)
        if terminated or truncated:
            observation, info = env.reset()
    observations, masks, actions = map(np.array, zip(*rows, strict=True))
    return {"observation": observations} | ({"action_mask": masks} if masked else {}), actions


def agrees(model: onnx.ModelProto, inputs: dict[str, np.ndarray], expected: np.ndarray, space: Any) -> bool:
    """Rounding may move a continuous action a little, or choose the other of two actions that are all but tied."""
    model = deepcopy(model)
    model.graph.output.add().name = VALUES
    session = onnxruntime.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])
    actions, values = session.run(None, inputs)
    if actions.shape != expected.shape:
        return False
    if isinstance(space, gym.spaces.Box):
        return bool((np.abs(actions - expected) <= 1e-4 * (space.high.astype(np.float64) - space.low)).all())
    table = from_joint(np.arange(joint_space(space).n), space).reshape(1, values.shape[1], -1)
    ours, theirs = (values[(table == each.reshape(len(each), 1, -1)).all(2)] for each in (actions, expected))
    return bool(np.allclose(ours, theirs, rtol=1e-5, atol=1e-6))


def export(run: Path, output: Path) -> dict[str, str]:
    """Returns a description of each input and of the output."""
    path = model_path(run)
    if output.is_dir() or not output.parent.is_dir() or output.suffix != ".onnx":
        raise BadInput(f"--output must be a file ending in .onnx, in a folder that exists, not {output}")
    script = script_of(path)
    pixels = script.runtime.view.kind == "images"
    try:
        args, arrays = script.read_model(script.runtime, path)
        args.capture_video = args.cuda = False
        with closing(script.make_eval_env(args)) as env:
            script.read_model(script.runtime, path, env)  # which checks the spaces
            policy = script.policy_with(script.runtime, args, arrays, env)
            inputs, expected = play(env, policy, getattr(args, "action_masks", False), pixels)
    except script.BadInput as error:
        raise BadInput(error) from error
    model, facts = policy_model(args, arrays, env, pixels)
    onnx.checker.check_model(model)
    for size in (1, CHECKED):
        if not agrees(model, {name: rows[:size] for name, rows in inputs.items()}, expected[:size], env.action_space):
            raise BadInput(f"the exported graph does not act as the policy in {path} does, so nothing was written")
    with explaining(f"cannot write {output}"):
        output.write_bytes(model.SerializeToString())
    return facts
