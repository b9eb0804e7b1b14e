"""Writes the manual's curve of `dqn_atari_jax.py` on Breakout, and its CSV, from a run that may be unfinished.

python tools/plot_main_job.py RUN_FOLDER
"""

import sys
from pathlib import Path

import matplotlib
import numpy as np
from cleanrl_scripts.benchmark.reading.filters import RETURN
from cleanrl_scripts.benchmark.reading.tensorboard_reader import read_events
from cleanrl_scripts.benchmark.reports.figures import STYLE, pen_for
from matplotlib.figure import Figure

DOCS = Path(__file__).parents[1] / "docs"
EVERY, GAMES = 50_000, 100  # a point every so many steps, which is the mean of the latest so many games
# Estimated from the plot of dqn_atari_jax.py in CleanRL's documentation, by millions of steps.
CLEANRL = {1: 27, 1.5: 72, 2: 145, 2.5: 250, 3: 315, 4: 355, 10: 355}


def main(folder: Path) -> None:
    log = read_events(list(folder.glob("*tfevents*")), RETURN)
    steps = np.arange(EVERY, log.last_step + 1, EVERY)
    latest = np.searchsorted(log.curve.steps, steps, "right") - 1
    minutes, scores = log.curve.seconds[latest] / 60, log.curve.smoothed(GAMES)[latest]
    rows, header = np.column_stack([steps, minutes, scores]), "step,minutes,mean_score"
    np.savetxt(DOCS / "seeds" / "breakout-jax.csv", rows, "%d,%.1f,%.1f", header=header, comments="")

    with matplotlib.rc_context(STYLE):
        figure = Figure(figsize=(6.4, 3.4), layout="constrained")
        axes = figure.add_subplot(title="Breakout-v5", xlabel="Million steps", ylabel=f"Mean score of {GAMES} games")
        axes.plot(steps / 1e6, scores, label="dqn_atari_jax.py, 8 environments, one seed", **pen_for(0))
        label = "CleanRL, 1 environment, estimated from its plot"
        axes.plot(list(CLEANRL), list(CLEANRL.values()), ":.", color="grey", label=label, zorder=1)
        axes.set(xlim=(0, 10), ylim=(0, None))
        axes.legend(frameon=False, loc="lower right")
        figure.savefig(DOCS / "images" / "breakout.png", dpi=130)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
