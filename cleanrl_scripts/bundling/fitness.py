"""Checks an algorithm against the runtime's interface, and names each part that it lacks."""

import ast
import re

from .reading import Source, Unfit

CALLS = {
    "make_env": ["args"],
    "make_envs": ["args", "vectorize"],
    "Agent": ["args", "observation_space", "action_space"],
    "train": ["args", "envs", "agent", "buffer", "run"],
}
OPTIONAL_CALLS = {"ReplayBuffer": CALLS["Agent"], "Rollout": CALLS["Agent"], "to_env_actions": ["actions", "space"]}
PIXEL_CALLS = {"atari_game": ["env_id"], "make_pixel_env": ["args"]}
FLAGS = ["env_id", "env_kwargs", "num_envs", "seed", "total_timesteps", "exp_name", "tags", "runs_dir", "track"]
PIXEL_FLAGS = ["screen_size", "frame_stack", "grayscale"]


def flags_of(algorithm: Source) -> dict[str, str]:
    """Each flag's annotation, as text."""
    node = algorithm.find("Args")
    lines = [line for line in (node.body if node else []) if isinstance(line, ast.AnnAssign)]
    return {ast.unparse(line.target): ast.unparse(line.annotation) for line in lines}


def takes_pixels(algorithm: Source) -> bool:
    return bool(PIXEL_CALLS.keys() & algorithm.defined)


def uses_jax(algorithm: Source) -> bool:
    frameworks = {item.module.partition(".")[0] for item in algorithm.imports} & {"torch", "jax"}
    if len(frameworks) != 1:
        raise Unfit("it must import either torch or jax, at its top")
    return "jax" in frameworks


def method(node: ast.ClassDef, name: str) -> ast.FunctionDef | None:
    return next((line for line in node.body if isinstance(line, ast.FunctionDef) and line.name == name), None)


def accepts(node: ast.ClassDef | ast.FunctionDef | None, count: int) -> bool:
    """Whether it can be called with `count` arguments. What is inherited or assigned gets the benefit of the doubt."""
    if isinstance(node, ast.ClassDef):
        return accepts(method(node, "__init__"), count + 1)
    if node is None:
        return True
    most = len(node.args.posonlyargs) + len(node.args.args)
    return most - len(node.args.defaults) <= count and (count <= most or node.args.vararg is not None)


def check_fitness(algorithm: Source) -> None:
    pixels, jax = takes_pixels(algorithm), uses_jax(algorithm)
    calls = CALLS | {name: OPTIONAL_CALLS[name] for name in sorted(algorithm.defined & OPTIONAL_CALLS.keys())}
    lacking = [name for name in ("SCRIPT", "Args", *["EVAL_EPSILON"] * pixels) if name not in algorithm.defined]
    for name, parameters in (calls | (PIXEL_CALLS if pixels else {})).items():
        if name not in algorithm.defined or not accepts(algorithm.find(name), len(parameters)):
            lacking.append(f"{name}({', '.join(parameters)})")
    if "Args" in algorithm.defined:
        lacking += [f"Args.{flag}" for flag in FLAGS + PIXEL_FLAGS * pixels if flag not in flags_of(algorithm)]
    if isinstance(agent := algorithm.find("Agent"), ast.ClassDef) and not agent.bases:
        if method(agent, "act") is None:
            lacking.append("Agent.act(observations)")
        if not re.search(rf"\.{'state' if jax else 'policy'}\b", ast.unparse(agent)):
            lacking.append("Agent.state, with the policy's weights in state.policy" if jax else "Agent.policy")
    code = ast.unparse(algorithm.tree)
    lacking += [f"a call of run.{name}() in train" for name in ("continues", "advance") if f".{name}(" not in code]
    if lacking:
        raise Unfit(f"above its marked line it lacks {'; '.join(lacking)}")
