"""What the recipes share: their flags, a sweep over several arms, and a report on it."""

import argparse
import functools
import importlib.util
import json
import shlex
import shutil
import statistics
import sys
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from dataclasses import replace
from io import StringIO
from pathlib import Path
from typing import Any, NamedTuple

from .. import PACKAGE
from ..common import atari_ids, git
from ..common.cli import Parser, UsageError, at_least, exit_with
from ..common.output_paths import check_folder, user_path
from ..common.run_files import SWEEP_FOLDER, is_number, read_json
from ..common.table_formats import Table
from ..launch import slurm, sweep
from ..launch.code_hashes import RUNTIME, digest, script_digest
from ..launch.command import Command
from ..launch.jobs import Job
from ..reading.filters import parse_filters
from ..reading.local_runs import LocalRuns
from ..reading.run_scores import Result
from ..reading.select_runs import collect
from ..reports import rlops
from ..reports.flags import add_report_flags
from ..reports.latex import tabular

SB3 = f"{PACKAGE}.sb3"
SB3_USES = tuple(f"{PACKAGE}.baselines.{name}" for name in ("sb3_training", "sb3_agents", "sb3_flags"))
TRIAL_FLAGS = "--total-timesteps 400 --learning-starts 360 --buffer-size 1000 --eval-episodes 1"
ROLLOUT_TRIAL_FLAGS = "--total-timesteps 400 --num-envs 4 --num-steps 32 --update-epochs 1 --eval-episodes 1"
CAPTION = (
    "A training return is a run's mean over the last tenth of its steps, unless the title says otherwise. "
    "Our figures with a ± are the mean and the standard deviation over seeds."
)


class Arm(NamedTuple):
    """One column of a table: a module with its flags, on each environment, with so many seeds."""

    name: str
    module: str
    flags: dict[str, str]  # for each environment
    seeds: int
    edit: tuple[str, str] | None = None  # run a copy in which the first text is replaced by the second
    uses: tuple[str, ...] = ()  # other modules that it depends on; without any, it runs from a copy
    start_seed: int = 1
    trial: str = ""  # its flags for --trial, if it does not take a script's


def source(module: str) -> Path:
    spec = importlib.util.find_spec(module)
    assert spec and spec.origin
    return Path(spec.origin)


@functools.cache
def code_of(script: Path) -> str:
    """As it was when the recipe began, so that an edit during the runs does not lose them for the table."""
    return script_digest(script)


def frozen(command: Command, text: bytes, runs_dir: Path) -> Command:
    """The command on a script with this text, beside a copy of the runtime, so that the user can go on editing."""
    folder = runs_dir / SWEEP_FOLDER / "scripts" / digest(text, code_of(command.script))
    script = folder / command.script.name
    if not script.exists() or script.read_bytes() != text:
        shutil.copytree(
            RUNTIME, folder / RUNTIME.name, ignore=shutil.ignore_patterns("__pycache__"), dirs_exist_ok=True
        )
        script.write_bytes(text)
    return replace(command, start=[sys.executable, str(script)], script=script)


def trial_flags(env_id: str, budget: str = TRIAL_FLAGS) -> str:
    """A tiny budget, and episodes short enough to end within it."""
    limit = {"max_num_frames_per_episode": 160} if atari_ids.game(env_id) else {"max_episode_steps": 20}
    return f"{budget} --env-kwargs {shlex.quote(json.dumps(limit))}"


def evaluation(result: Result) -> float:
    stored = read_json(path := Path(result.run.location, "run.json"))
    returns = stored.get("eval_returns")
    if stored.get("eval_cut"):
        print(f"warning: {stored['eval_cut']} of the evaluation's episodes in {path} were cut", file=sys.stderr)
    if not (returns and isinstance(returns, list) and all(map(is_number, returns))):
        raise UsageError(f"{path} has no valid eval_returns")
    return statistics.fmean(returns)


def mean_and_std(values: Sequence[float]) -> str:
    return f"{statistics.fmean(values):,.1f} ± {statistics.pstdev(values):,.1f}"


def each_seed(values: Sequence[float]) -> str:
    return ", ".join(f"{value:.0f}" for value in values)


def describe(verdict: dict[str, Any], number: str = "{:+.1f}") -> str:
    """The verdict, with its estimate and interval."""
    if verdict["interval"] is None:
        return verdict["verdict"]
    estimate, low, high = map(number.format, (verdict["estimate"], *verdict["interval"]))
    return f"{verdict['verdict']}: {estimate} ({low} to {high})"


class Study:
    def __init__(self, name: str, options: argparse.Namespace) -> None:
        self.options, self.tag = options, f"{name}-trial" if options.trial else name
        self.runs_dir = Path(options.runs_dir, self.tag).absolute()
        self.output = Path(options.output_dir, self.tag)
        self.hardware: set[str] = set()

    def seeds(self, arm: Arm) -> int:
        return 1 if self.options.trial else arm.seeds

    def tag_of(self, arm: Arm) -> str:
        """It changes with the arm's code and flags, so that no table takes in runs of another version."""
        texts = [code_of(source(module)) for module in (arm.module, *arm.uses)]
        return f"{self.tag}-{digest(texts, arm.flags, arm.edit)}"

    def command(self, arm: Arm, env_id: str) -> Command:
        flags = shlex.split(arm.flags[env_id])
        if self.options.trial and arm.trial:
            flags += shlex.split(arm.trial)
        elif self.options.trial:
            budget = ROLLOUT_TRIAL_FLAGS if "pqn" in arm.module else TRIAL_FLAGS
            flags += shlex.split(trial_flags(env_id, budget)) + ["--eval-frequency", "200"] * (
                "--eval-frequency" in flags
            )
        command = Command([sys.executable, "-m", arm.module], [*flags, "--exp-name", arm.name], source(arm.module))
        if arm.uses:
            return command
        text = command.script.read_bytes().decode()
        if arm.edit and text.count(arm.edit[0]) != 1:
            raise UsageError(f"{command.script.name} no longer has {arm.edit[0]!r} exactly once; update the recipe")
        return frozen(command, (text.replace(*arm.edit) if arm.edit else text).encode(), self.runs_dir)

    def jobs(self, arms: Sequence[Arm]) -> list[Job]:
        """The arms take turns on each seed and environment, so that a drift in the machine's speed favours none."""
        jobs, commit = [], git.working_tree(Path(__file__).parent)[0]
        for arm in arms:
            for env_id in arm.flags:
                seeds = {"start_seed": arm.start_seed, "num_seeds": self.seeds(arm)}
                where = argparse.Namespace(env_ids=[env_id], runs_dir=self.runs_dir, **seeds)
                jobs += sweep.make_jobs(where, self.command(arm, env_id), [self.tag_of(arm)], [], commit)
        return sorted(jobs, key=lambda job: (job.seed, job.env_id))

    def filters(self, arms: Sequence[Arm]) -> list[str]:
        return [f"{arm.name}?tag={self.tag_of(arm)}&cl={arm.name}" for arm in arms]

    def results(self, arm: Arm, env_id: str) -> list[Result]:
        """In the order of their seeds. No table is made from some of the seeds."""
        (experiment,) = parse_filters([self.filters([arm])], [[env_id]])
        results = collect(LocalRuns([self.runs_dir]), [experiment], allow_empty=False)[experiment][env_id].results
        if [result.run.seed for result in results] != [str(seed + arm.start_seed) for seed in range(self.seeds(arm))]:
            raise UsageError(f"{arm.name} on {env_id} has {len(results)} usable seeds, not {self.seeds(arm)}")
        self.hardware |= {", ".join(f"{k}: {v}" for k, v in result.run.hardware.items()) for result in results}
        return results

    def report(self, name: str, arms: Sequence[Arm], env_ids: Sequence[str], *flags: str) -> dict[Any, Any]:
        """Writes a report whose baseline is the first arm. Returns its verdicts by arm, environment and metric."""
        stem = self.output / name
        files = ["--runs-dir", str(self.runs_dir), "--output-filename", str(stem), "--report"]
        layout = ["--ncols", str(min(len(env_ids), 3 if len(env_ids) < 10 else 6)), "--ncols-legend", "4"]
        add_report_flags(parser := Parser(None))
        options = parser.parse(["--filters", *self.filters(arms), "--env-ids", *env_ids, *files, *layout, *flags])
        with redirect_stdout(StringIO()):
            rlops.rlops(options)
        verdicts = read_json(Path(f"{stem}.json"))["verdicts"]
        return {(verdict["experiment"], verdict["env_id"], verdict["metric"]): verdict for verdict in verdicts}


def beside_the_first(study: Study, arms: list[Arm], title: str) -> Table:
    """A row for each arm on their one environment, with its change from the first arm."""
    (env_id,) = arms[0].flags
    verdicts, rows = study.report("curves", arms, [env_id], "--rolling", "8"), []
    for arm in arms:
        results = study.results(arm, env_id)
        change = "baseline" if arm is arms[0] else describe(verdicts[arm.name, env_id, "return"], "{:+.0f}")
        training, returns = mean_and_std([result.score for result in results]), list(map(evaluation, results))
        minutes = mean_and_std([result.runtime_s / 60 for result in results])
        rows.append([arm.name, training, change, mean_and_std(returns), each_seed(returns), minutes])
    header = ["Run", "Training return", "Change", "Evaluation", "Each seed's evaluation", "Minutes"]
    return Table(title, header, rows)


def run_recipe(
    name: str,
    description: str | None,
    parts: dict[str, list[Arm]],
    tabulate: Callable[[Study, list[Arm]], list[Table]],
    argv: Sequence[str] | None,
) -> None:
    """`parts` names the groups of arms that can be run alone. The first is the default."""

    def recipe(options: argparse.Namespace) -> int:
        rlops.require_report_packages()
        arms, study = parts[options.part], Study(f"{name}-{options.part}" if len(parts) > 1 else name, options)
        check_folder("--output-dir", study.output)
        if options.training:
            check_folder("--runs-dir", study.runs_dir)
            code = sweep.launch(study.jobs(arms), options.workers, slurm.settings(options))
            if code or options.workers == 0:
                return code
        tables = [replace(table, note=CAPTION) for table in tabulate(study, arms)]
        text = "".join(f"{table.title}\n\n{table.markdown()}\n" for table in tables)
        text += f"{CAPTION}\nHardware of each run: " + "; ".join(sorted(study.hardware)) + "\n"
        study.output.mkdir(parents=True, exist_ok=True)
        (study.output / "table.md").write_text(text, encoding="utf-8")
        (study.output / "table.tex").write_text("\n".join(map(tabular, tables)), encoding="utf-8")
        print(f"{text}\nThe table and the figures are in {study.output}")
        return 0

    parser, first = Parser(description), next(iter(parts))
    parser.set_defaults(part=first)
    if len(parts) > 1:
        parser.add_argument("--part", choices=parts, default=first, help=f"what to run ({first})")
    parser.add_argument("--workers", type=at_least(0), help="runs at a time (1); 0 only prints the commands")
    parser.add_argument("--runs-dir", type=user_path, default="runs", help="the runs go in a folder under this (runs)")
    parser.add_argument(
        "--output-dir", type=user_path, default="figures", help="the table and figures go under this (figures)"
    )
    parser.add_switch("--trial", help="one seed and a tiny budget, to see that it all works")
    parser.add_switch("--training", default=True, help="with --no-training, only make the table from existing runs")
    slurm.add_flags(parser)
    exit_with(recipe, parser.parse(argv))
