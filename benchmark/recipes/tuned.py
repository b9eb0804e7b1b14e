"""The RL Baselines3 Zoo's tuned DQN settings, as commands of ours, beside the Zoo's benchmark table.

That table has one run of each task. Seeds differ most on CartPole, so the `peer` part meets Stable-Baselines3 there.
"""

import importlib
import json
from collections.abc import Sequence
from contextlib import redirect_stdout
from io import StringIO
from pathlib import Path

from ..common.table_formats import Table
from .study import SB3, SB3_USES, Arm, Study, describe, each_seed, evaluation, mean_and_std, run_recipe

SHARED = "--hidden-sizes 256 256 --loss huber --max-grad-norm 10 --eval-episodes 100"
SETTINGS = {
    "CartPole-v1": "--total-timesteps 50000 --learning-rate 2.3e-3 --batch-size 64 --buffer-size 100000 "
    "--learning-starts 1000 --train-frequency 256 --gradient-steps 128 --target-network-frequency 10 "
    "--exploration-fraction 0.16 --end-e 0.04",
    "Acrobot-v1": "--total-timesteps 100000 --learning-rate 6.3e-4 --batch-size 128 --buffer-size 50000 "
    "--learning-starts 0 --train-frequency 4 --gradient-steps 4 --target-network-frequency 250 "
    "--exploration-fraction 0.12 --end-e 0.1",
    "MountainCar-v0": "--total-timesteps 120000 --learning-rate 4e-3 --gamma 0.98 --batch-size 128 --buffer-size 10000 "
    "--learning-starts 1000 --train-frequency 16 --gradient-steps 8 --target-network-frequency 600 "
    "--exploration-fraction 0.2 --end-e 0.07",
}
ZOO = {"CartPole-v1": "500.0", "Acrobot-v1": "-76.6", "MountainCar-v0": "-100.8"}
FLAGS = {env_id: f"{SHARED} {flags}" for env_id, flags in SETTINGS.items()}
SCRIPT, CARTPOLE = "cleanrl_scripts.dqn", "CartPole-v1"
KEEP_THE_BEST = "--eval-frequency 2500 --eval-episodes 10"
PARTS = {
    "zoo": [Arm("dqn", SCRIPT, {env_id: f"{flags} {KEEP_THE_BEST}" for env_id, flags in FLAGS.items()}, 5)],
    "peer": [
        Arm("sb3", SB3, {CARTPOLE: f"--script dqn {FLAGS[CARTPOLE]}"}, 10, uses=(*SB3_USES, SCRIPT)),
        Arm("dqn", SCRIPT, {CARTPOLE: FLAGS[CARTPOLE]}, 10),
    ],
}


def fresh_score(model: Path, episodes: int) -> float:
    """What --eval gives. It plays none of the episodes by which a best model was chosen."""
    script = importlib.import_module(SCRIPT)
    with redirect_stdout(StringIO()) as output:
        script.main(script.Args(eval=str(model), eval_episodes=episodes))
    return json.loads(output.getvalue())["mean_return"]


def beside_the_zoo(study: Study, arm: Arm) -> Table:
    results = {env_id: study.results(arm, env_id) for env_id in ZOO}
    study.report("curves", [arm], list(SETTINGS), "--rolling", "20")
    rows, episodes = [], 1 if study.options.trial else 100
    for env_id, published in ZOO.items():
        last, best = (
            [fresh_score(Path(result.run.location, f"{name}.safetensors"), episodes) for result in results[env_id]]
            for name in ("model", "best_model")
        )
        rows.append([env_id, mean_and_std(last), each_seed(last), mean_and_std(best), each_seed(best), published])
    header = ["Task", "Last model", "Each seed's last", "Best model", "Each seed's best", "The Zoo (one run)"]
    return Table("DQN with the Zoo's settings", header, rows)


def beside_the_peer(study: Study, arms: list[Arm]) -> Table:
    verdicts, rows = study.report("beside-sb3", arms, [CARTPOLE], "--rolling", "20"), []
    for arm in arms:
        results = study.results(arm, CARTPOLE)
        change = "baseline" if arm is arms[0] else describe(verdicts[arm.name, CARTPOLE, "return"])
        training, returns = mean_and_std([result.score for result in results]), list(map(evaluation, results))
        rows.append([arm.name, training, change, mean_and_std(returns), each_seed(returns)])
    header = ["Run", "Training return", "Change", "Evaluation", "Each seed's evaluation"]
    return Table(f"{CARTPOLE} beside Stable-Baselines3", header, rows)


def tabulate(study: Study, arms: list[Arm]) -> list[Table]:
    return [beside_the_zoo(study, *arms) if arms is PARTS["zoo"] else beside_the_peer(study, arms)]


def main(argv: Sequence[str] | None = None) -> None:
    run_recipe("tuned", __doc__, PARTS, tabulate, argv)


if __name__ == "__main__":
    main()
