"""The RL Baselines3 Zoo's tuned DQN settings, as commands of ours, beside the Zoo's benchmark table."""

from collections.abc import Sequence

from ..tables import Table
from .study import Arm, Study, each_seed, evaluation, mean_and_std, run_recipe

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
PARTS = {"all": [Arm("dqn", "cleanrl_scripts.dqn", {env: f"{SHARED} {flags}" for env, flags in SETTINGS.items()}, 5)]}


def tabulate(study: Study, arms: list[Arm]) -> list[Table]:
    study.report("curves", arms, list(SETTINGS), "--rolling", "20")
    rows = []
    for env_id, published in ZOO.items():
        returns = [evaluation(result) for result in study.results(arms[0], env_id)]
        rows.append([env_id, mean_and_std(returns), each_seed(returns), published])
    return [Table("Evaluation with the Zoo's settings", ["Task", "Ours", "Each seed", "The Zoo (one run)"], rows)]


def main(argv: Sequence[str] | None = None) -> None:
    run_recipe("tuned", __doc__, PARTS, tabulate, argv)


if __name__ == "__main__":
    main()
