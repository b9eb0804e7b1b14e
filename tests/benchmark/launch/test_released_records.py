"""The records of two sweeps and a search, as version 0.1 stored them. One of the search's three trials crashed."""

import tarfile

import optuna
import pytest
from made_up_runs import ROOT, call, report

from benchmark import sweep, tune
from benchmark.tuning import study_storage
from benchmark.tuning.failed_trials import without_crashes

PLAIN = "python3 -S old.py"
KEYED = PLAIN + """ --env-kwargs '{"api_key": "FAKE1", "url": "tcp://me:FAKE2@sim", "goal_key": "target"}'"""
ONE_RUN = ["--env-ids", "A-v0", "--num-seeds", "1"]


@pytest.fixture(autouse=True)
def sample(cwd):
    with tarfile.open(ROOT / "tests" / "samples" / "records-0.1.tar.xz") as archive:
        archive.extractall(cwd, filter="data")


@pytest.mark.parametrize(("command", "tag"), [(PLAIN, "plain"), (KEYED, "keyed")])
def test_a_sweep_knows_its_finished_run(command, tag):
    result = call(sweep.main, "--command", command, *ONE_RUN, "--tags", tag)
    assert (result.code, "1 finished already, 0 to resume, 0 to start" in result.out) == (0, True)


def test_a_report_reads_the_runs_and_hides_their_secrets(cwd):
    result = report(cwd / "runs", filters=["old?tag=plain", "old?tag=keyed"])
    assert result.entry["A-v0", "return"]["candidate_values"] == [pytest.approx(60.1)]
    assert ("tcp://me:<secret>@sim" in result.out, "FAKE" in result.out) == (True, False)


def test_a_search_carries_on_and_its_crash_no_longer_counts(cwd):
    words = ["--confirm-seeds", "0", "--trials", "4", "--space", "learning-rate=log:1e-3:100"]
    result = call(tune.main, "--command", KEYED, *ONE_RUN, *words)
    assert (result.code, "Trials: 3 finished already, 0 to resume, 1 to start" in result.out) == (0, True)
    study = optuna.load_study(study_name="old", storage=study_storage.url(cwd / "runs" / "old.db"))
    assert [trial.state.name for trial in without_crashes(study).trials[:3]] == ["COMPLETE", "RUNNING", "COMPLETE"]
    assert "FAKE" not in str(study.user_attrs)
