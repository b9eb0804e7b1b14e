"""What vectorizing costs: DQN with its default flags, on 1 and on 8 environments, beside CleanRL's table.

The control is a copy that makes one update per --train-frequency vector steps, and so an eighth of the updates.
"""

from collections.abc import Sequence

from ..common.table_formats import Table
from ..reading.run_scores import Result
from .study import Arm, Study, describe, each_seed, mean_and_std, run_recipe

TOLERANCES = {"CartPole-v1": 50, "Acrobot-v1": 10, "MountainCar-v0": 10}
# From CleanRL's documentation of DQN: 1 environment, 3 seeds.
CLEANRL = {
    "dqn": ["488.69 ± 16.11", "-91.54 ± 7.20", "-194.95 ± 8.48"],
    "dqn_jax": ["498.38 ± 2.29", "-88.89 ± 1.56", "-188.90 ± 11.78"],
}
FEWER_UPDATES = ("step % args.train_frequency == 0", "step % (args.train_frequency * args.num_envs) == 0")


def arm(script: str, num_envs: int, seeds: int) -> Arm:
    flags = dict.fromkeys(TOLERANCES, f"--num-envs {num_envs}")
    return Arm(f"{script}-{num_envs}", f"cleanrl_scripts.{script}", flags, seeds)


PARTS = {
    "jax": [
        arm("dqn_jax", 1, 10),
        arm("dqn_jax", 8, 10),
        arm("dqn_jax", 8, 10)._replace(name="control", edit=FEWER_UPDATES),
    ],
    "torch": [arm("dqn", 1, 5), arm("dqn", 8, 5)],
}


def collapsed(result: Result, tolerance: float) -> bool:
    """It gave back over half of what it had gained at its best 100 episodes, and more than the tolerance."""
    curve = result.curve.smoothed(100)[min(100, len(result.curve.values)) - 1 :]
    return bool(curve.max() - result.score > max(tolerance, (curve.max() - curve[0]) / 2))


def tabulate(study: Study, arms: list[Arm]) -> list[Table]:
    study.report("curves", arms, list(TOLERANCES))
    rows, seeds = [], []
    for (env_id, tolerance), published in zip(TOLERANCES.items(), CLEANRL[arms[0].module.split(".")[1]], strict=True):
        verdicts: dict[tuple, dict] = {}
        for candidate in arms[1:]:
            pair, name = [arms[0], candidate], f"{candidate.name}-{env_id}"
            verdicts |= study.report(name, pair, [env_id], "--return-tolerance", str(tolerance))
        for each in arms:
            results = study.results(each, env_id)
            scores, seconds = [result.score for result in results], sum(r.runtime_s for r in results) / len(results)
            lost = f"{sum(collapsed(result, tolerance) for result in results)} of {len(results)}"
            judged = [f"baseline; CleanRL: {published}", ""]
            if each is not arms[0]:
                runtime = verdicts[each.name, env_id, "runtime"]
                judged = [describe(verdicts[each.name, env_id, "return"]), describe(runtime, "{:.2f}x")]
            rows.append([env_id, each.name, mean_and_std(scores), lost, judged[0], f"{seconds:.0f}", judged[1]])
            seeds.append([env_id, each.name, each_seed(scores)])
    header = ["Task", "Run", "Return", "Collapsed", "Change in return", "Seconds", "Change in time"]
    return [Table("What vectorizing costs", header, rows), Table("Each seed", ["Task", "Run", "Returns"], seeds)]


def main(argv: Sequence[str] | None = None) -> None:
    run_recipe("vectorizing", __doc__, PARTS, tabulate, argv)


if __name__ == "__main__":
    main()
