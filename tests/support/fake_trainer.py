"""Stands in for a training script: the same flags, folders and exit codes, with no learning and no imports to wait for.

While the file that --gate names is absent, a run goes on and on. The module of a `module:Id` multiplies the score
by its FACTOR.
"""

import argparse
import hashlib
import importlib
import itertools
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

SCORE = 100

parser = argparse.ArgumentParser()
for flag in ("--env-id", "--resume", "--gate", "--note", "--fail-while", "--events"):
    parser.add_argument(flag)
parser.add_argument("--env-kwargs", "--env_kwargs")
parser.add_argument("--wrappers", nargs="+", default=[])
parser.add_argument("--seed", type=int)
parser.add_argument("--runs-dir", default="runs")
parser.add_argument("--exp-name", default=Path(__file__).stem)
parser.add_argument("--like-cleanrl", action="store_true", help="write no run.json")
parser.add_argument("--service", action="store_true", help="keep a child process, as W&B does")
parser.add_argument("--signals-needed", type=int, default=1)
args = parser.parse_args()
secrets = json.loads(os.environ.get("CLEANRL_SECRETS", "{}"))
given = [secrets.get(text, text) for text in (args.env_kwargs, *args.wrappers) if text]
named = args.env_id
service = subprocess.Popen(["sleep", "300"]) if args.service else None
signals = []


def note_signal(number, _):
    signals.append(number)
    print(f"signal {len(signals)}")


for number in (signal.SIGINT, signal.SIGTERM):
    signal.signal(number, note_signal)

if args.resume:
    folder = Path(args.resume)
    record = json.loads((folder / "run.json").read_text())
    args = argparse.Namespace(**record["config"])
    if ":" in args.env_id and named != args.env_id:
        sys.exit("error: name the module again")
else:
    if args.env_id == "Nowhere-v0":
        print("error: no such environment", file=sys.stderr)
        sys.exit(2)
    env_id = args.env_id if args.like_cleanrl else args.env_id.replace("/", "_").replace(":", "-")
    names = (f"{env_id}__{args.exp_name}__{args.seed}__{second}" for second in itertools.count(int(time.time())))
    folder = next(path for name in names if not (path := Path(args.runs_dir, name)).exists())
    folder.mkdir(parents=True)
    tags = [tag for tag in os.environ.get("WANDB_TAGS", "").split(",") if tag]
    record = {"format": 1, "config": vars(args), "tags": tags, "global_step": 1000, "runtime_s": 60, "starts": []}


def save(status):
    if not args.like_cleanrl:
        (folder / "partial").write_text(json.dumps(record | {"status": status}))
        (folder / "partial").replace(folder / "run.json")


cores = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else None
record["starts"].append({"time": time.time(), "cores": cores, "after": record.get("status")})
record["starts"][-1]["given"] = [text[::-1] for text in given]
factor = 1
if ":" in args.env_id:
    sys.path.append(os.getcwd())
    before = set(sys.modules)
    factor = importlib.import_module(args.env_id.partition(":")[0]).FACTOR
    files = {name: Path(sys.modules[name].__file__) for name in sys.modules.keys() - before}
    record["modules"] = {
        name: {"path": os.path.relpath(file), "sha256": hashlib.sha256(file.read_bytes()).hexdigest()}
        for name, file in files.items()
    }
record["variables"] = {name: os.environ.get(name) for name in ("OMP_NUM_THREADS", "CUDA_VISIBLE_DEVICES")}
save("running")
print(f"training seed {args.seed}")
deadline = time.monotonic() + 900
while args.gate and not Path(args.gate).exists() and len(signals) < args.signals_needed and time.monotonic() < deadline:
    time.sleep(0.02)
if signals:
    if service:
        time.sleep(0.2)
        record["service_alive"] = service.poll() is None
    save("interrupted")
    sys.exit(128 + signals[0])
if args.fail_while and Path(args.fail_while).exists() and args.seed == 2:
    save("failed")
    sys.exit(f"the simulator broke on {given[0]}" if given else "the simulator broke")
if args.events:  # a folder with an event file for each score
    shutil.copy(Path(args.events, str(factor * SCORE * args.seed)), folder / "events.out.tfevents.1")
save("finished")
