"""A search over a script whose return is known: 100 at a learning rate of 0.01, and 20 less for each factor of 10."""

import json
import math
import os
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import optuna
import pytest
from filelock import FileLock
from made_up_runs import call, with_verdicts
from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.trial import TrialState
from sweep_helpers import (
    alone_command,
    background_sweep,
    command,
    enter_project,
    records,
    statuses,
    wait_until,
    write_env,
)

from benchmark import tune
from benchmark.common.cli import UsageError
from benchmark.launch.grid import parse_entries
from benchmark.tuning import study_storage
from benchmark.tuning.failed_trials import without_crashes
from benchmark.tuning.objective import ReturnRange
from benchmark.tuning.search_space import parse_space

SMALL = ["--env-ids", "A-v0", "--num-seeds", "1", "--confirm-seeds", "0", "--space", "learning-rate=log:1e-5:1"]


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    return enter_project(tmp_path, monkeypatch)


def run(*words, flags=""):
    return with_verdicts(call(tune.main, *alone_command(flags), *SMALL, *words), "figures/tune")


def study(path="runs/alone.db"):
    return optuna.load_study(study_name="alone", storage=study_storage.url(Path(path).absolute()))


def states():
    return [trial.state.name for trial in study().trials]


def test_the_three_kinds_of_space():
    entries = ["a=log:1e-4:1e-2", "b=-1:0.5", "c=1:10", "d_e=log:10:1000", "f=8,64 64", "g=True,False", "h=0:1"]
    assert parse_space(parse_entries("--space", entries, ""), {"c": "INT", "h": "{None}|FLOAT"}) == {
        "a": FloatDistribution(1e-4, 1e-2, log=True),
        "b": FloatDistribution(-1, 0.5),
        "c": IntDistribution(1, 10),
        "d-e": IntDistribution(10, 1000, log=True),
        "f": CategoricalDistribution(["8", "64 64"]),
        "g": CategoricalDistribution(["True", "False"]),
        "h": FloatDistribution(0, 1),
    }


@pytest.mark.parametrize("zero", [-20, 0, 20])
def test_a_score_rises_with_the_return_and_is_bounded(zero):
    scores = [ReturnRange(zero, 20).normalise(value) for value in (-1e9, zero - 20, zero, zero + 20, zero + 41, 1e9)]
    assert scores == sorted(set(scores)) and scores[1:4] == [-0.5, 0, 0.5] and -1 < scores[0] < scores[-1] < 1


@pytest.mark.slow
def test_a_search_ends_with_a_verdict_on_fresh_seeds_and_the_winning_command(project):
    words = ["--env-ids", "A-v0", "Big-v0", "--trials", "4", "--workers", "2", "--runs-dir", "my runs?%20"]
    result = run(*words, "--confirm-seeds", "5", "--check", "--space", "hidden-sizes=4,8 8")
    trials = study("my runs?%20/alone.db").trials
    for trial in trials:
        gain = 40 - 20 * abs(math.log10(trial.params["learning-rate"]) + 2)
        assert trial.value == pytest.approx(gain / (abs(gain) + 60.1), abs=1e-4), "the large returns count no more"
    best = max(trials, key=lambda trial: trial.value)
    rate, sizes = best.params["learning-rate"], best.params["hidden-sizes"].split()
    assert shlex.split(result.out.splitlines()[-1])[2:] == [
        "alone.py",
        "--learning-rate",
        f"{rate:.6g}",
        "--hidden-sizes",
        *sizes,
    ]
    assert (result.json["verdict"], result.code, "[4/4] trial" in result.out) == ("improvement", 0, True)
    assert result.entry["A-v0", "return"]["baseline_values"] == pytest.approx([60.2, 60.3, 60.4, 60.5, 60.6])
    count = len(records("my runs?%20"))
    again = run(
        *words,
        "--confirm-seeds",
        "2",
        "--space",
        "hidden-sizes=4,8 8",
        "--baseline-command",
        alone_command("--learning-rate 0.01")[1],
    )
    assert again.entry["A-v0", "return"]["baseline_values"] == pytest.approx([100.2, 100.3])
    assert len(records("my runs?%20")) == count + 4


@pytest.mark.slow
def test_a_poor_trial_is_stopped_mid_run_and_one_that_diverges_is_recorded(project, monkeypatch):
    monkeypatch.setattr(study_storage, "STARTUP_TRIALS", 1)
    words = [*alone_command(), *SMALL[:-1], "learning-rate=log:1e-9:100", "gate=never,alone.py"]
    hold_to = study_storage.StudyStorage.hold_to

    def hold_and_enqueue(self, definition):
        hold_to(self, definition)
        for rate, gate in [(0.01, "alone.py"), (1e-8, "never"), (50, "alone.py"), (0.01, "alone.py")]:
            self.study.enqueue_trial({"learning-rate": rate, "gate": gate})

    monkeypatch.setattr(study_storage.StudyStorage, "hold_to", hold_and_enqueue)
    result = call(tune.main, *words, "--trials", "4")
    good, poor, diverged, _ = study().trials
    assert (result.code, states()) == (0, ["COMPLETE", "PRUNED", "FAIL", "COMPLETE"])
    assert (list(good.intermediate_values), list(poor.intermediate_values)) == ([0, 1, 2], [0])
    assert [record["status"] for record in records() if record["config"]["gate"] == "never"] == ["running"]
    assert (diverged.value, "non-finite loss" in diverged.user_attrs["failure"]) == (None, True)
    assert "--learning-rate 0.01 " in result.out.splitlines()[-1]


@pytest.mark.slow
@pytest.mark.parametrize(("send", "number"), [(os.killpg, signal.SIGKILL), (os.kill, signal.SIGTERM)])
def test_a_search_carries_on_after_a_kill_and_opens_in_optuna(project, send, number):
    (project / "gate").touch()
    assert run("--trials", "1", flags="--gate gate").code == 0
    (project / "gate").unlink()
    with background_sweep(*alone_command("--gate gate"), *SMALL, "--trials", "3", module="benchmark.tune") as process:
        wait_until(lambda: "running" in statuses() and study().trials[1].intermediate_values)
        send(process.pid, number)
        assert process.wait(120) in (-number, 128 + number)
    stopped = study().trials[1]
    (project / "gate").touch()
    result = run("--trials", "3", flags="--gate gate")
    assert (result.code, states(), study().trials[1].params) == (0, ["COMPLETE"] * 3, stopped.params)
    assert "Trials: 1 finished already, 1 to resume, 1 to start" in result.out
    assert len({trial.params["learning-rate"] for trial in study().trials}) == 3
    if number == signal.SIGKILL:
        words = ["trials", "--storage", "sqlite:///runs/alone.db", "--study-name", "alone", "--format", "json"]
        listed = subprocess.check_output([Path(sys.executable).with_name("optuna"), *words])
        assert [trial["number"] for trial in json.loads(listed)] == [0, 1, 2]


@pytest.mark.slow
def test_a_study_takes_no_trials_of_another_question(project):
    assert run("--trials", "1").code == 0
    for words, cause in [
        (["--num-seeds", "2"], "--num-seeds"),
        (["--space", "autotune=True,False"], "another --space"),
    ]:
        assert cause in run(*words).err
    with FileLock(project / "runs" / ".alone.db.lock"):
        assert "another search is using" in run().err
    (project / "alone.py").write_text((project / "alone.py").read_text() + "# edited\n")
    assert "another text of the script; name a new one with --study" in run().err
    assert (run("--trials", "1", "--study", "second").code, states()) == (0, ["COMPLETE"])


def test_a_study_takes_no_trials_after_an_edit_to_a_module(project):
    words = [*command(), *SMALL[:-1], "note=a,b", "--env-ids", "maze:A-v0", "--trials", "1"]
    write_env(project)
    assert call(tune.main, *words).code == 0
    write_env(project, -1)
    assert "another text of rewards.py; name a new one with --study" in call(tune.main, *words).err


SPACE = {"x": FloatDistribution(0, 1)}


def add_trial(stored, x, value, state=TrialState.COMPLETE, **attributes):
    facts = {"params": {"x": x}, "distributions": SPACE, "user_attrs": attributes}
    marks = {} if attributes else dict.fromkeys(range(3), value)
    stored.study.add_trial(optuna.create_trial(state=state, value=value, intermediate_values=marks, **facts))


def prunings(stored, values):
    trial, found = stored.ask(SPACE), []
    for step, value in enumerate(values):
        trial.report(value, step)
        found.append(trial.should_prune())
    return found


@pytest.mark.parametrize(("state", "value"), [(TrialState.FAIL, None), (TrialState.COMPLETE, -1)], ids=["now", "0.1"])
def test_crashes_do_not_start_the_pruner_and_it_judges_a_trials_best(project, state, value):
    stored = study_storage.StudyStorage(project / "x.db", "x", 0, prune=True)
    for _ in range(4):
        add_trial(stored, 0.9, value, state, failure="it crashed")
    add_trial(stored, 0.1, 200)
    assert prunings(stored, [10]) == [False]
    for _ in range(4):
        add_trial(stored, 0.1, 200)
    assert (prunings(stored, [10]), prunings(stored, [210, 10, 10])) == ([True], [False] * 3)


def test_the_sampler_keeps_away_from_crashes(project):
    stored = study_storage.StudyStorage(project / "x.db", "x", 0, prune=True)
    for step in range(10):
        add_trial(stored, 0.5 + step / 20, None, TrialState.FAIL, failure="it crashed")
        add_trial(stored, step / 20, step, TrialState.PRUNED)
    draws = [without_crashes(stored.study).ask(SPACE).params["x"] for _ in range(20)]
    assert max(draws) < 0.7


@pytest.mark.slow
def test_a_search_that_cannot_go_on_says_why(project):
    message = "cannot score alone on A-v0, seed 1, a baseline run of the untuned --command: failed"
    assert message in run(flags="--learning-rate 9").err
    assert "no trial finished" in call(tune.main, *alone_command(), *SMALL[:-1], "learning-rate=2:9", "--trials", 1).err
    (project / "runs" / "broken.db").write_text("not a database" * 100)
    assert "cannot open" in run("--study", "broken").err


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--space", "total-timestep=1:2"], "did you mean --total-timesteps?"),
        (["--space", "gate=1"], "must be log:LOW:HIGH"),
        (["--space", "gate=a:b"], "must be log:LOW:HIGH"),
        (["--space", "gate=2:1"], "LOW must be below HIGH"),
        (["--space", "gate=log:0:1"], "and above 0"),
        (["--study", "../x"], "letters, digits"),
        (["--workers", "0"], "1 or more"),
        (["--output-filename", "figs/"], "is a folder"),
        (["--baseline-command", "missing.py"], "cannot read the script"),
    ],
)
def test_bad_input_is_refused_before_anything_runs(project, words, cause):
    result = run(*words)
    assert (result.code, (project / "runs").exists()) == (2, False)
    assert cause in result.err


@pytest.mark.parametrize(
    ("words", "prunes"),
    [
        ("", True),
        ("--no-prune", False),
        ("--score time-to-target --target 50", False),
        ("--score steps-to-target --target 50 --prune", True),
    ],
)
def test_a_search_for_a_target_is_not_pruned_by_its_returns(words, prunes, monkeypatch):
    def refuse(path, name, seed, prune):
        raise UsageError(f"prune={prune}")

    monkeypatch.setattr(study_storage, "opened", refuse)
    assert f"prune={prunes}" in run(*words.split()).err
