"""`make demo`: solve CartPole and film it, run the Atari job for a short while, and write a report."""

import json
import os
import shlex
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
RUNS = Path("runs", time.strftime("demo-%Y%m%d-%H%M%S"))
SOLVED, ROUND_STEPS, MOST_STEPS = 475, 25_000, 300_000


def python(command: str) -> None:
    print(f"\n$ python {command}", flush=True)
    if code := subprocess.run([sys.executable, *shlex.split(command)], cwd=ROOT).returncode:
        sys.exit(code)


def solve_cartpole() -> Path:
    """Train, and extend the same run until its evaluation is good enough."""
    python(
        f"cleanrl_scripts/dqn_jax.py --num-envs 8 --total-timesteps {4 * ROUND_STEPS} --keep-checkpoint"
        f" --learning-rate 1e-3 --target-network-frequency 250 --runs-dir {RUNS.as_posix()}"
    )
    (folder,) = (path.relative_to(ROOT) for path in (ROOT / RUNS).iterdir())
    while True:
        record = json.loads((ROOT / folder / "run.json").read_text())
        if sum(record["eval_returns"]) >= SOLVED * len(record["eval_returns"]):
            return folder
        if record["global_step"] >= MOST_STEPS:
            sys.exit(f"CartPole did not evaluate at {SOLVED} within {MOST_STEPS:,} steps")
        total = record["global_step"] + ROUND_STEPS
        python(f"cleanrl_scripts/dqn_jax.py --resume {folder.as_posix()} --total-timesteps {total}")


def main() -> None:
    os.environ.setdefault("SDL_VIDEODRIVER", "dummy")  # the video needs no window
    folder = solve_cartpole()
    python(f"cleanrl_scripts/dqn_jax.py --eval {folder.as_posix()} --eval-episodes 1 --capture-video")
    python(
        "cleanrl_scripts/dqn_atari_jax.py --env-id Breakout-v5 --num-envs 8 --total-timesteps 12000"
        f" --learning-starts 10000 --buffer-size 20000 --eval-episodes 1 --runs-dir {RUNS.as_posix()}"
    )
    python(
        f"-m benchmark.rlops --runs-dir {RUNS.as_posix()} --filters dqn_jax"
        f" --env-ids CartPole-v1 --output-filename {RUNS.as_posix()}/report --report"
    )
    print(f"\nvideo:  {next((ROOT / folder / 'videos').iterdir()).relative_to(ROOT)}\nreport: {RUNS / 'report.html'}")


if __name__ == "__main__":
    main()
