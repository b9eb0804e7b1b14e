"""Reports with a column for each setting, a ranking, and several metrics."""

import numpy as np
import pytest
from made_up_runs import STEADY, add_group, add_run, read, report

from benchmark.stats import error_rates, ranking
from cleanrl_scripts.runtime.storage.formats import AS_MADE

RETURN, LENGTH = "charts/episodic_return", "charts/episodic_length"
BOTH = [f"?metric={RETURN}&metric={LENGTH}", "dqn?tag=old", "dqn?tag=new"]


def add_rate(runs, rate, shift=0, tag="grid", scores=STEADY, **options):
    return add_group(runs, tag, [score + shift for score in scores], config={"learning_rate": rate}, **options)


def grouped(runs, *flags, filters=("dqn?tag=grid",)):
    return report(runs, "--group-by", "learning-rate", *flags, filters=filters)


def test_two_learning_rates_under_one_tag(tmp_path):
    add_rate(tmp_path, 1e-3, 50)
    add_rate(tmp_path, 5e-5)
    result = grouped(tmp_path)
    entry = result.entry["CartPole-v1", "return"]
    assert (entry["baseline"], entry["experiment"]) == ("learning_rate=5e-05", "learning_rate=0.001")
    assert (len(entry["baseline_values"]), len(entry["candidate_values"]), result.json["left_out"]) == (5, 5, [])
    assert "learning_rate=0.001 is ahead of all the others" in result.out
    assert "they differ in learning_rate: --group-by learning_rate" in report(tmp_path, filters=["dqn?tag=grid"]).out


def test_each_column_meets_its_own_values_in_the_baseline(tmp_path):
    for tag, rates in [("old", [0.1, 0.2]), ("new", [0.2, 0.3])]:
        for rate in rates:
            add_rate(tmp_path, rate, tag=tag)
    result = grouped(tmp_path, filters=["dqn?tag=old&cl=Old", "dqn?tag=new&cl=New"])
    assert {(entry["experiment"], entry["baseline"]) for entry in result.json["pooled"]} == {
        ("New, learning_rate=0.2", "Old, learning_rate=0.2"),
        ("New, learning_rate=0.3", "Old, learning_rate=0.1"),
    }


def test_runs_without_the_setting(tmp_path, monkeypatch):
    add_rate(tmp_path, 0.1)
    add_group(tmp_path, "grid")
    assert read(grouped(tmp_path), ".csv").startswith(",learning_rate=0.1,learning_rate=not recorded\n")
    monkeypatch.setitem(AS_MADE, "learning_rate", 0.0)
    assert read(grouped(tmp_path), ".csv").startswith(",learning_rate=0,learning_rate=0.1\n")


def test_an_unreadable_run_is_missed_in_every_column(tmp_path):
    add_rate(tmp_path, 0.1)
    add_rate(tmp_path, 0.2)
    (add_run(tmp_path, "grid", 1, seed=6) / "run.json").write_text("{")
    result = grouped(tmp_path, "--check")
    assert (len(result.json["left_out"]), result.code) == (2, 3)


def test_the_ranking_says_when_the_leaders_cannot_be_told_apart(tmp_path):
    for rate, shift in [(1, -60), (2, 0.5), (3, 0)]:
        add_rate(tmp_path, rate, shift)
        add_rate(tmp_path, rate, env_id="Big-v0", scores=[1000 * (score + shift) for score in STEADY])
    result = grouped(tmp_path, "--report")
    places = [(place["experiment"][-1], place["behind"]) for place in result.json["ranking"]]
    assert places == [("2", False), ("3", False), ("1", True)]
    best = result.json["ranking"][0]
    assert best["interval"][0] < best["score"] == pytest.approx(61.5 / 62.5) and best["score"] < best["interval"][1]
    for text in (result.out, read(result, ".html"), read(result, "_report.md"), read(result, "_ranking.tex")):
        assert "cannot tell the leaders apart: learning_rate=2; learning_rate=3." in text
    lowest = grouped(tmp_path, "--lower-is-better", RETURN).json["ranking"]
    assert [(place["experiment"][-1], place["behind"]) for place in lowest] == [("1", False), ("3", True), ("2", True)]


@pytest.mark.slow
@pytest.mark.parametrize("scores", ["normal, 20% noise", "two-peaked, half fail"])
def test_among_equals_the_leader_is_rarely_said_to_beat_another(scores):
    rng, alarms = np.random.default_rng(0), 0
    for _ in range(300):
        entrants = [list(error_rates.SCORES[scores](rng, (2, 5))) for _ in range(6)]
        leader = max(entrants, key=ranking.mean_score)
        alarms += any(ranking.is_behind(leader, other, 6) for other in entrants)
    assert alarms / 300 <= 0.05


@pytest.fixture
def doubled_lengths(tmp_path):
    add_group(tmp_path, "old", [[score] * 20 for score in STEADY])
    add_group(tmp_path, "new", [[score] * 10 for score in STEADY])
    return tmp_path


@pytest.mark.parametrize("head", [BOTH[0], f"?metrics={LENGTH}&metrics={RETURN}"])
def test_doubled_lengths_are_a_regression_where_lower_is_better(doubled_lengths, head):
    result = report(doubled_lengths, "--lower-is-better", LENGTH, "--check", "--report", filters=[head, *BOTH[1:]])
    verdicts = [result.verdict["CartPole-v1", name] for name in ("return", LENGTH, "runtime")]
    assert (verdicts, result.code) == (["no regression", "regression", "no regression"], 1)
    entry = result.entry["CartPole-v1", LENGTH]
    assert (entry["estimate"], entry["interval"], entry["confidence"]) == (50, [50, 50], 0.975)
    for text in (result.out, read(result, ".html"), read(result, "_report.md")):
        assert "Episodic Return (each run" in text and f"{LENGTH} (each run" in text
    suffix = "_charts_episodic_length" if head == BOTH[0] else ""
    assert read(result, f"{suffix}.csv").splitlines()[1] == "CartPole-v1,50.00 ± 0.00,100.00 ± 0.00"


def test_another_metric_alone_has_its_own_name(doubled_lengths):
    result = report(doubled_lengths, filters=[f"?metric={LENGTH}", *BOTH[1:]])
    assert result.verdict["CartPole-v1", LENGTH] == "improvement"
    assert "return" not in result.out.lower()


def test_a_tolerance_in_points_is_for_the_return_alone(doubled_lengths):
    entry = report(doubled_lengths, "--return-tolerance", "70", filters=BOTH).entry
    assert [entry["CartPole-v1", name]["tolerance"] for name in ("return", LENGTH)] == [70, 5]


def test_a_metric_that_the_candidate_did_not_log_does_not_pass(doubled_lengths):
    result = report(doubled_lengths, "--check", filters=[f"?metric={RETURN}&metric=losses/typo", *BOTH[1:]])
    assert (result.code, "it logged no losses/typo" in result.out) == (3, True)


@pytest.mark.slow
@pytest.mark.parametrize(("scores", "envs", "seeds"), [("normal around zero", 3, 10), ("two-peaked, half fail", 1, 3)])
def test_the_false_alarm_rate_holds_over_all_metrics_together(scores, envs, seeds):
    assert error_rates.regression_rate(error_rates.SCORES[scores], envs, seeds, 0, trials=500, metrics=5) <= 0.05
