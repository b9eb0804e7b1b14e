"""--init-from: a new run that starts from another's weights."""

import hashlib
from collections.abc import Collection
from dataclasses import replace
from typing import Any

import numpy as np

from .checkpoints import Learner, check_fit
from .errors import BadInput, explaining, say
from .interface import Arrays, Flags, Script
from .normalizing import split_model
from .policies import make_agent
from .stored import CHECKPOINT, MODEL, default_flags, model_path, read_model


def with_source_flags(script: Script, args: Flags, given: Collection[str]) -> Flags:
    """The source's weights fit only inputs like its own, and an epsilon that starts at 1 would not act with them."""
    source, changes = read_model(script, args.init_from, given=args)[0], {}
    if getattr(source, "normalize_observations", False):
        changes["normalize_observations"] = True
    elif getattr(args, "normalize_observations", False):
        raise BadInput(f"{args.init_from} was trained on raw observations; drop --normalize-observations")
    if hasattr(args, "end_e") and "start_e" not in given and "start_e" in (defaults := default_flags(script)):
        unset = replace(args, start_e=defaults["start_e"])  # Args may work it out from other flags
        changes |= {"start_e": args.end_e} if args.start_e == unset.start_e else {}
    return replace(args, **changes)


def shapes_of(arrays: Arrays) -> dict[str, tuple[int, ...]]:
    return {name: array.shape for name, array in arrays.items()}


def start_from(script: Script, args: Flags, learner: Learner, env: Any) -> dict[str, Any]:
    """Load the policy, and the other networks if a checkpoint beside it has them. Returns what run.json notes."""
    framework, agent, path = script.framework, learner.agent, model_path(args.init_from)
    source, arrays = read_model(script, path, given=args)
    weights, normalizer = split_model(arrays)
    own = framework.weights(agent)
    with explaining(f"cannot start from {path}; give the flags that set its shapes"):
        check_fit(own, weights)
    with framework.building():  # what any fresh agent of the source has, like a support, comes from flags
        fresh = framework.weights(make_agent(script, replace(source, seed=(source.seed + 1) % 2**32, cuda=False), env))
    learned = {name: array for name, array in weights.items() if not np.array_equal(array, fresh.get(name, []))}
    framework.load_weights(agent, own | learned)
    if normalizer:
        vars(learner.normalizer).update(vars(normalizer))

    parts = framework.networks(agent)
    others, taken = [part for part in parts if part != "policy" and "target" not in part], []
    if others and path.name == MODEL and (checkpoint := path.with_name(CHECKPOINT)).exists():
        problem = f"cannot start from {checkpoint}; a copy of the model alone would start the rest afresh"
        with explaining(problem), np.load(checkpoint) as saved:
            for part in others:
                keys = {name: f"agent/{part}/{name}".rstrip("/") for name in framework.weights(agent, part)}
                stored = {name: saved[key] for name, key in keys.items() if key in saved}
                check_fit(framework.weights(agent, part), stored)
                framework.load_weights(agent, stored, part)
        taken = others
    elif others:
        say(f"starting afresh, since no checkpoint lies beside the model: {', '.join(others)}")
    for target in (part for part in parts if "target" in part):
        for online in (framework.weights(agent, part) for part in ("policy", *others)):
            if shapes_of(online) == shapes_of(framework.weights(agent, target)):
                framework.load_weights(agent, online, target)
                break
    return {"path": str(path), "sha256": hashlib.sha256(path.read_bytes()).hexdigest(), "parts": ["policy", *taken]}
