"""Times a report over made-up runs."""

import argparse
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from .. import PACKAGE
from ..common.hardware import processor
from ..reading import synthetic_runs

TAGS, STEPS, RUNTIME_S, STARTED = ("before", "after"), 10_000_000, 3600, 1_700_000_000


def scale(args: argparse.Namespace) -> int:
    rng, progress = np.random.default_rng(0), np.linspace(0, 400, args.episodes)
    curves = (progress + rng.normal(0, 40, args.episodes) for _ in range(args.seeds))
    events = [synthetic_runs.encode(synthetic_runs.episodes(curve, STEPS, RUNTIME_S, STARTED)) for curve in curves]
    with tempfile.TemporaryDirectory() as folder:
        # Making events is slower than reading them, so each seed's are made once and written to a file for each run.
        for env, seed, side in np.ndindex(args.envs, args.seeds, len(TAGS)):
            config = {"env_id": f"Game{env}-v5", "exp_name": "dqn", "seed": seed, "total_timesteps": STEPS}
            stored = {"tags": [TAGS[side]], "runtime_s": RUNTIME_S * rng.normal(1, 0.01)}
            synthetic_runs.write_run(Path(folder), config, events[seed], STARTED + side, **stored)
        flags = ["--runs-dir", folder, "--output-filename", f"{folder}/report", "--ncols", "5", "--report", "--check"]
        command = [sys.executable, "-m", f"{PACKAGE}.rlops", *flags, "--filters", *(f"dqn?tag={t}" for t in TAGS)]
        start = time.perf_counter()
        code = subprocess.run(command, stdout=subprocess.DEVNULL).returncode
        seconds = time.perf_counter() - start
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    megabytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6
    print(
        f"{len(TAGS) * args.envs * args.seeds} runs of {args.episodes:,} episodes: {seconds:.1f} s "
        f"({usage.ru_utime + usage.ru_stime:.1f} s of processor time) and {megabytes:.0f} MB on {processor()}"
    )
    return code
