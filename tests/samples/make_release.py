"""Writes release-VERSION.tar.xz: a tiny run of every script, and what the same code makes of it on a resume.

python tests/samples/make_release.py VERSION
"""

import importlib
import json
import os
import shutil
import sys
import tarfile
import tempfile
from dataclasses import fields
from pathlib import Path

from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import cleanrl_scripts

SAMPLES = Path(__file__).absolute().parent
LINEAGES = Path(cleanrl_scripts.__file__).parent / "runtime" / "storage" / "lineages.json"
FLAGS = {"num_envs": 4, "total_timesteps": 200, "learning_starts": 100, "train_frequency": 10, "buffer_size": 300}
FLAGS |= {"target_network_frequency": 3, "batch_size": 8, "num_steps": 5, "update_epochs": 1, "num_minibatches": 1}
FLAGS |= {"hidden_sizes": (8,), "actor_sizes": (8,), "memory_size": 4, "n_atoms": 11, "screen_size": (3, 3)}
FLAGS |= {"channels": (2,), "image_features": 4, "eval_episodes": 2, "keep_checkpoint": True}
RESUMED_TO = 260


def make_run(name):
    module = importlib.import_module(f"cleanrl_scripts.{name}")
    flags = {flag.name: FLAGS[flag.name] for flag in fields(module.Args) if flag.name in FLAGS}
    toy = {"bandit": True, "action": "box" if name.startswith(("sac", "td3", "xqc")) else "three"}
    toy["observation"] = [3, 3] if "screen_size" in flags else "goals" if name == "sac_her" else "vector"
    folder = module.main(module.Args(env_id="toy_envs:Toy-v0", env_kwargs=json.dumps(toy), **flags)).rename(name)
    (folder / ".lock").unlink(missing_ok=True)

    resumed = module.main(module.Args(resume=shutil.copytree(name, f"{name}-resumed"), total_timesteps=RESUMED_TO))
    record, events = json.loads((resumed / "run.json").read_text()), EventAccumulator(str(resumed)).Reload()
    tags = [tag for tag in events.Tags()["scalars"] if tag.startswith("losses/")]
    losses = {tag: [(row.step, row.value) for row in events.Scalars(tag) if row.step > 200] for tag in tags}
    expected = {"total_timesteps": RESUMED_TO, "losses": losses} | {k: record[k] for k in ("updates", "eval_returns")}
    (folder / "expected.json").write_text(json.dumps({"resumed": expected}))
    return folder


def main(version):
    with tempfile.TemporaryDirectory() as scratch, tarfile.open(SAMPLES / f"release-{version}.tar.xz", "x:xz") as tar:
        os.chdir(scratch)
        os.environ["XDG_CONFIG_HOME"] = scratch  # so that a throwaway key signs the runs
        shutil.copy(SAMPLES.parent / "support" / "toy_envs.py", ".")
        for name in json.loads(LINEAGES.read_bytes()):
            tar.add(make_run(name))


if __name__ == "__main__":
    main(sys.argv[1])
