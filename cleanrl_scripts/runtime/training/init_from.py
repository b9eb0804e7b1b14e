"""--init-from: starts a new run from the weights of another."""

import hashlib
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import BadInput, explaining, say
from ..policies.load_policy import NetworkMismatch, check_network
from ..policies.normalize_observations import split_model
from ..storage.checkpoints import Learner
from ..storage.formats import BEST_MODEL, CHECKPOINT, LEARNER, MODEL
from ..storage.hub_download import is_on_hub
from ..storage.model_files import StoredFile, check_fit
from .run import Run


def learner_beside(model: Path) -> Path | None:
    """Only for a model under its own name: any other may have been put there from elsewhere."""
    files = [model.with_name(name) for name in (CHECKPOINT, LEARNER) if model.name in (MODEL, BEST_MODEL)]
    return next((file for file in files if file.exists()), None)


def load_networks(learner: Learner, path: Path, networks: list[str]) -> None:
    framework = learner.algorithm.framework
    problem = f"cannot start from {path}; a copy of the model alone would start the rest afresh"
    with explaining(problem), np.load(path) as saved:
        for network in networks:
            own = framework.weights(learner.agent, network)
            keys = {name: f"agent/{network}/{name}".rstrip("/") for name in own}
            stored = {name: saved[key] for name, key in keys.items() if key in saved}
            check_fit(own, stored)
            framework.load_weights(learner.agent, stored, network)


def start_from(source: StoredFile, run: Run) -> dict[str, Any]:
    """Load the policy, and the other networks if they lie beside it. Returns what run.json notes."""
    learner, algorithm, path = run.learner, run.learner.algorithm, source.path
    framework, agent = algorithm.framework, learner.agent
    weights, normalizer = split_model(source.arrays)
    with explaining(f"cannot start from {path}; give the flags that set its shapes"):
        check_fit(framework.weights(agent), weights)
    framework.load_weights(agent, weights)
    if not run.args.allow_changed_script:  # with it, weights may start another network on purpose
        try:
            with framework.building():
                check_network(algorithm, source, run.checker, allow_changed_script=False)
        except NetworkMismatch as error:
            raise BadInput(f"{error}, or pass --allow-changed-script") from None
    if normalizer:
        vars(learner.normalizer).update(vars(normalizer))

    others, beside = [name for name in algorithm.networks if name != "policy"], learner_beside(path)
    if others and beside:
        load_networks(learner, beside, others)
    elif others:
        problem = f"starting afresh, since no {LEARNER} lies beside the model: {', '.join(others)}"
        say(f"{problem}. The policy gets worse until they have learnt; start from the run's folder if you have it")
    for network, target in algorithm.networks.items():
        if target:
            framework.load_weights(agent, framework.weights(agent, network), target)
    parts = ["policy", *(others if beside else [])]
    origin = run.args.init_from if is_on_hub(run.args.init_from) else str(path)
    return {"path": origin, "sha256": hashlib.sha256(path.read_bytes()).hexdigest(), "parts": parts}
