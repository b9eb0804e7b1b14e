"""Records versions, the device and the user's modules in run.json, and copies the script into the run's folder."""

import os
from importlib.metadata import version
from typing import Any

from ..errors import explaining, warn
from ..flags.definitions import Flags
from ..loggers.wandb_logger import tags_of
from ..storage.code_hashes import local_modules, runtime_digest
from ..storage.script_fingerprints import copies_in, fingerprint, stored_source
from .resolve_flags import Job
from .run import Run


def new_record(args: Flags) -> dict[str, Any]:
    return {"tags": tags_of(args), "wandb_id": os.urandom(8).hex(), "checkpoint_step": 0, "event_files": []}


def describe(job: Job, run: Run, device: str) -> None:
    """Bring the record up to date, and keep what it says of how the run began."""
    algorithm, record = job.algorithm, run.record
    libraries = [*algorithm.framework.libraries, "numpy", "gymnasium"]
    if algorithm.images and "atari_game" in algorithm.images:
        libraries.append("ale-py")
    if run.args.vectorize == "envpool":
        libraries.append("envpool")
    setup = {"device": device, "versions": {name: version(name) for name in libraries}}
    if "device" in record and setup != (last := {key: record.get(key) for key in setup}) and run.global_step:
        record["earlier_setups"] = [*record.get("earlier_setups", []), last | {"until_step": run.global_step}]
    record |= setup
    record |= run.header | {
        "algorithm": record.get("algorithm", run.header["algorithm"]),
        "config": record.get("config", {}) | run.header["config"],  # with the flags that only an earlier script had
        "runtime": runtime_digest(),
        "eval_returns": [],
        "eval_cut": 0,
        "stop_reason": None,
    }
    record.pop("eval_success_rate", None)
    if not algorithm.redefined:
        record.pop("redefined", None)
    changed = note_modules(job, run)
    if changed:
        warn(f"these modules have changed since the run began: {', '.join(changed)}")


def note_modules(job: Job, run: Run) -> list[str]:
    """Add the user's modules that have been imported by now. Returns those that differ from what the record has."""
    then, now = run.record.get("modules", {}), local_modules(job.start, job.algorithm.flags.__module__)
    run.record["modules"] = now | then
    return sorted(name for name in then.keys() & now.keys() if then[name]["sha256"] != now[name]["sha256"])


def copy_script(run: Run) -> None:
    """The one that begins the run, and any other that carries it on, so that the folder always has one that can."""
    algorithm = run.learner.algorithm
    known = fingerprint(stored_source(algorithm))
    if not algorithm.source or known in copies_in(run.folder):
        return
    name = algorithm.file.stem if algorithm.file else algorithm.name
    path = run.folder / (f"{name}_{known}.py" if run.args.resume else f"{name}.py")
    with explaining(f"cannot write to {run.folder}; check --runs-dir"):
        path.write_text(stored_source(algorithm), encoding="utf-8")
