"""The whole policy as an ONNX model: what comes before the network, and what comes after."""

import math
from typing import Any

import gymnasium as gym
import numpy as np
import onnx

from ..runtime.actions import choices_of, from_joint, joint_space
from ..runtime.interface import Arrays, Flags
from ..runtime.normalizing import CLIP, split_model
from .networks import Graph, network

OPSET, IR_VERSION = 17, 8  # old enough for most runtimes
VALUES = "values"  # the network's output, which the check reads


def input_of(space: Any, pixels: bool) -> tuple[Any, tuple[int, ...], str]:
    """The type and shape of one observation, and what it means."""
    if pixels:
        return np.uint8, space.shape, "a stack of frames from 0 to 255, the oldest first, as make_envs shows it"
    if isinstance(space, gym.spaces.Box):
        return np.float32, space.shape, "the environment's raw observation"
    if isinstance(space, gym.spaces.Discrete):
        return np.int64, (), "the environment's raw observation"
    return np.float32, (gym.spaces.flatdim(space),), f"gymnasium.spaces.flatten of the raw observation, a {space}"


def features_of(graph: Graph, space: Any, pixels: bool) -> str:
    if pixels:
        images, (stack, height, width, *colours) = graph.cast("observation", np.float32), space.shape
        if colours:
            images = graph.reshape(graph("Transpose", images, perm=[0, 4, 1, 2, 3]), colours[0] * stack, height, width)
        return graph("Div", images, np.float32(255))
    if isinstance(space, gym.spaces.Discrete):
        states = np.arange(space.start, space.start + space.n, dtype=np.int64)
        return graph.cast(graph("Equal", graph.reshape("observation", 1), states), np.float32)
    return graph.reshape("observation", gym.spaces.flatdim(space))


def legal_actions(graph: Graph, space: Any) -> str:
    """A float flag for each joint action, from a mask that holds each part's flags in turn."""
    choices = choices_of(space) or [int(space.n)]
    columns = np.stack(np.unravel_index(np.arange(math.prod(choices)), choices), 1) + np.cumsum([0, *choices[:-1]])
    flags = graph("Gather", graph.cast("action_mask", np.float32), columns.astype(np.int64), axis=1)
    return graph("ReduceMin", flags, axes=[2], keepdims=0)


def bounded_actions(graph: Graph, outputs: str, space: Any) -> None:
    low, high = space.low.ravel(), space.high.ravel()
    mean = graph("Gather", outputs, np.arange(len(low), dtype=np.int64), axis=1)
    shares = graph("Div", graph("Add", graph.cast(graph("Tanh", mean), np.float64), 1.0), 2.0)
    actions = graph("Add", graph("Mul", shares, high.astype(np.float64) - low), low.astype(np.float64))
    graph.reshape(graph("Min", graph("Max", graph.cast(actions, space.dtype), low), high), *space.shape, name="action")


def policy_model(args: Flags, arrays: Arrays, env: Any, pixels: bool) -> tuple[onnx.ModelProto, dict[str, str]]:
    """The model, and a description of each input and of the output."""
    graph, (weights, normalizer), actions = Graph(), split_model(arrays), env.action_space
    ports = {"observation": input_of(env.observation_space, pixels)}
    features, legal = features_of(graph, env.observation_space, pixels), None
    if normalizer:
        centred = graph("Sub", graph.cast(features, np.float64), normalizer.mean)
        features = graph.cast(graph("Div", centred, normalizer.scale()), np.float32)
        features = graph("Clip", features, np.float32(-CLIP), np.float32(CLIP))
    if getattr(args, "action_masks", False):
        ports["action_mask"] = np.bool_, (sum(choices_of(actions) or [int(actions.n)]),), "true for each legal action"
        features = graph("Concat", features, legal := legal_actions(graph, actions), axis=1)
    outputs = network(graph, features, weights, pixels)
    if legal:
        outputs = graph("Where", graph.cast(legal, np.bool_), outputs, np.float32(-1e30))
    graph("Identity", outputs, name=VALUES)
    if isinstance(actions, gym.spaces.Box):
        bounded_actions(graph, VALUES, actions)
    else:
        table = from_joint(np.arange(joint_space(actions).n), actions)
        graph("Gather", table, graph("ArgMax", VALUES, axis=1, keepdims=0), name="action")
    ports["action"] = actions.dtype, actions.shape, f"an action of the environment, in {actions}"

    declared, facts = [], {}
    for name, (dtype, shape, meaning) in ports.items():
        kind = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        declared.append(onnx.helper.make_tensor_value_info(name, kind, ["batch", *map(int, shape)]))
        facts[name] = f"{np.dtype(dtype)} of shape ({', '.join(['batch', *map(str, shape)])}): {meaning}"
    body = onnx.helper.make_graph(graph.nodes, "policy", declared[:-1], declared[-1:], graph.constants)
    model = onnx.helper.make_model(body, opset_imports=[onnx.helper.make_opsetid("", OPSET)], ir_version=IR_VERSION)
    onnx.helper.set_model_props(model, facts | {"env_id": args.env_id})
    return model, facts
