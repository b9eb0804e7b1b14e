"""Plants faults in a copy of dqn.py, and sees whether `compare` finds them."""

import argparse
import importlib.util
import os
import shlex
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from .. import PACKAGE
from ..common.cli import UsageError
from ..common.git import git
from ..common.hardware import processor
from ..common.run_files import read_json
from ..common.table_formats import Table
from ..launch.code_hashes import RUNTIME

# Settings with which every seed learns to balance CartPole for a while, within seconds.
FLAGS = (
    "--total-timesteps 12000 --learning-starts 500 --learning-rate 2e-3 --train-frequency 4 --batch-size 64 "
    "--target-network-frequency 100 --exploration-fraction 0.3 --num-envs 4 --eval-episodes 0 --no-cuda"
)


class PlantedFault(NamedTuple):
    old: str
    new: str
    regresses: str | None  # the metric on which it must be caught

    def apply(self, text: str) -> str:
        if self.old and text.count(self.old) != 1:
            raise UsageError(f"dqn.py no longer has {self.old!r} exactly once; update PLANTS in {__file__}")
        return text.replace(self.old, self.new)


PLANTS = {
    "Nothing": PlantedFault("", "", None),
    "Every update copies the target network": PlantedFault(
        "self.optimizer.zero_grad()", "self.optimizer.zero_grad(); self.target = deepcopy(self.target)", "runtime"
    ),
    "The bootstrap's mask is inverted": PlantedFault("gamma * ~terminated", "gamma * terminated", "return"),
}


def dqn_text() -> str:
    spec = importlib.util.find_spec("cleanrl_scripts.dqn")
    if spec is None or spec.origin is None:
        raise UsageError("cannot find cleanrl_scripts/dqn.py; run this in a clone, or install the package")
    return Path(spec.origin).read_text(encoding="utf-8")


def _compare(script: Path, workers: int) -> dict[str, dict]:
    """The verdict on each metric, for the script against its last commit."""
    output = script.with_name("report")
    training = ["--command", f"{shlex.join([sys.executable, str(script)])} {FLAGS}", "--workers", str(workers)]
    places = ["--runs-dir", str(script.with_name("runs")), "--output-filename", str(output)]
    command = [sys.executable, "-m", f"{PACKAGE}.compare", "HEAD", *training, *places]
    # It starts in the copy's repository, or it would compare the user's too. A clone need not be installed.
    search_path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(RUNTIME.parents[1])]))
    environment = os.environ | {"PYTHONPATH": search_path}
    if subprocess.run(command, cwd=script.parent, env=environment, stdout=subprocess.DEVNULL).returncode:
        raise UsageError("compare failed")
    return {verdict["metric"]: verdict for verdict in read_json(output.with_suffix(".json"))["verdicts"]}


def planted(args: argparse.Namespace) -> int:
    original, rows, wrong, start = dqn_text(), [], 0, time.perf_counter()
    with tempfile.TemporaryDirectory() as folder:
        script = Path(folder, "dqn.py")
        script.write_text(original, encoding="utf-8")
        git(script.parent, "init")
        git(script.parent, "add", script.name)
        git(script.parent, "-c", "user.name=planted", "-c", "user.email=", "commit", "--no-gpg-sign", "-m", "Add DQN")
        for name, plant in PLANTS.items():
            print(f"Planted: {name}", file=sys.stderr)
            script.write_text(plant.apply(original), encoding="utf-8")
            verdicts = _compare(script, args.workers)
            caught = [metric for metric, verdict in verdicts.items() if verdict["verdict"] == "regression"]
            wrong += plant.regresses not in caught if plant.regresses else bool(caught)
            rows.append([name, _cell(verdicts["return"], "{:+.0f}"), _cell(verdicts["runtime"], "{:.2f}x")])
    print(Table("", ["Planted", "Return", "Runtime"], rows).markdown())
    print(f"{len(rows) - wrong} of {len(rows)} right, in {time.perf_counter() - start:.0f} s on {processor()}")
    return int(wrong > 0)


def _cell(verdict: dict, number: str) -> str:
    estimate, low, high = map(number.format, (verdict["estimate"], *verdict["interval"]))
    return f"{verdict['verdict']}: {estimate} ({low} to {high})"
