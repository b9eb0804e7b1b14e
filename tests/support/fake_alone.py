"""Stands in for a script without the runtime: a small run.json, no --resume, and no imports to wait for.

Its return is best at a learning rate of 0.01, and a thousand times larger on Big-v0. Above 1 it diverges.
While the file that --gate names is absent, a run hangs at three quarters of its steps.
"""

import argparse
import itertools
import json
import math
import os
import struct
import sys
import time
from pathlib import Path

parser = argparse.ArgumentParser(allow_abbrev=False)
for flag in ("--env-id", "--gate"):
    parser.add_argument(flag)
parser.add_argument("--seed", type=int)
parser.add_argument("--runs-dir", default="runs")
parser.add_argument("--exp-name", default=Path(__file__).stem)
parser.add_argument("--total-timesteps", type=int, default=1000)
parser.add_argument("--learning-rate", type=float, default=1e-4)
parser.add_argument("--hidden-sizes", type=int, nargs="+", default=[8])
parser.add_argument("--autotune", action=argparse.BooleanOptionalAction, default=True)
parser.add_argument("--env-kwargs", default="{}")
args = parser.parse_args()


def checksum(data):
    crc = 0xFFFFFFFF
    for byte in data:
        crc ^= byte
        for _ in range(8):
            crc = crc >> 1 ^ (crc & 1) * 0x82F63B78
    crc ^= 0xFFFFFFFF
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


def event(step, value, tag=b"charts/episodic_return"):
    scalar = bytes([0x0A, len(tag)]) + tag + b"\x15" + struct.pack("<f", value)
    data = b"\x09" + struct.pack("<d", time.time()) + bytes([0x10, step & 0x7F | 0x80, step >> 7])
    data += bytes([0x2A, len(scalar) + 2, 0x0A, len(scalar)]) + scalar
    size = struct.pack("<Q", len(data))
    return size + checksum(size) + data + checksum(data)


def save(status, step):
    tags = [tag for tag in os.environ.get("WANDB_TAGS", "").split(",") if tag]
    record = {"format": 1, "script": "dqn", "config": vars(args), "status": status, "tags": tags, "global_step": step}
    (folder / "partial").write_text(json.dumps(record | {"runtime_s": 60, "versions": {}}))
    (folder / "partial").replace(folder / "run.json")


names = (f"{args.env_id}__{args.exp_name}__{args.seed}__{second}" for second in itertools.count(int(time.time())))
folder = next(path for name in names if not (path := Path(args.runs_dir, name)).exists())
folder.mkdir(parents=True)
save("running", 0)
if args.learning_rate > 1:
    sys.exit("error: non-finite loss")
score = (100 - 20 * abs(math.log10(args.learning_rate) + 2) + args.seed / 10) * (1000 if args.env_id == "Big-v0" else 1)
with (folder / "events.out.tfevents.1").open("wb", buffering=0) as events:
    for part in range(4, 21):
        events.write(event(args.total_timesteps * part // 20, score))
        deadline = time.monotonic() + 300
        while part == 16 and args.gate and not Path(args.gate).exists() and time.monotonic() < deadline:
            time.sleep(0.02)
save("finished", args.total_timesteps)
