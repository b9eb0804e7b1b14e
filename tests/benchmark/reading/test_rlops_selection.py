"""Which runs a report reads, which it leaves out, and what it compares with what."""

import json

import pytest
from made_up_runs import STEADY, add_cleanrl_run, add_group, add_run, call, event_file, read, report

from benchmark import rlops
from benchmark.reading import synthetic_runs
from benchmark.reading.filters import pair_up, parse_filters
from benchmark.reading.local_runs import LocalRuns, read_run
from benchmark.reading.run_scores import Result
from benchmark.stats.config_differences import mixed_settings

CARTPOLE = ("CartPole-v1", "return")
PULL_REQUEST = ["dqn?tag=pr-370", "dqn_jax?tag=pr-370-jax", "dqn?tag=rlops-pilot", "dqn_jax?tag=rlops-pilot"]


@pytest.fixture
def runs(tmp_path):
    add_group(tmp_path, "old")
    return tmp_path


def scores(result, key=CARTPOLE):
    return result.entry[key]["candidate_values"]


@pytest.mark.parametrize(
    ("filters", "baseline", "expected"),
    [
        (PULL_REQUEST, "rlops-pilot", [(0, 2), (1, 3)]),
        (PULL_REQUEST, None, [(2, 0), (3, 1)]),
        (["dqn", "dqn_jax", "rainbow"], None, [(1, 0), (2, 0)]),
        (["dqn?tag=a", "rainbow?tag=b", "dqn?tag=b"], "a", [(1, 0), (2, 0)]),
        (["dqn?tag=a", "dqn?tag=b", "dqn?tag=c"], "b", [(0, 1), (2, 1)]),
        (["dqn"], None, []),
    ],
)
def test_baselines(filters, baseline, expected):
    pairs = pair_up(parse_filters([filters], []), baseline)
    assert [(filters.index(candidate.text), filters.index(base.text)) for candidate, base in pairs] == expected


def test_each_verdict_names_its_baseline(tmp_path):
    for text in PULL_REQUEST:
        add_group(tmp_path, text.partition("=")[2], name=text.partition("?")[0])
    result = report(tmp_path, "--baseline", "rlops-pilot", "--check", filters=PULL_REQUEST)
    named = [(verdict["experiment"], verdict["baseline"]) for verdict in result.json["verdicts"]]
    assert named == 2 * [tuple(PULL_REQUEST[::2])] + 2 * [tuple(PULL_REQUEST[1::2])]
    assert result.code == 0


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ("tag=new", [1, 2, 3]),
        ("tag=new&tag=extra", [2]),
        ("tag=new&learning_rate=1e-3", [1]),
        ("tag=new&seed=1&seed=3&user=anyone", [1, 3]),
        ("tag=new&autotune=False", [3]),
        ("tag=new&hidden_sizes=(64,64)", [2]),
        ("tag=new&optimizer.value.name=sgd", [3]),
    ],
)
def test_tags_are_anded_and_repeated_settings_ored(runs, query, expected):
    add_run(runs, "new", 1, seed=1, config={"learning_rate": 0.001})
    add_run(runs, "", 2, seed=2, tags=["new", "extra"], config={"hidden_sizes": [64, 64]})
    add_run(runs, "new", 3, seed=3, config={"autotune": False, "optimizer": {"name": "sgd"}})
    assert scores(report(runs, filters=["dqn?tag=old", f"dqn?{query}"])) == expected


def test_a_filter_that_matches_nothing_shows_what_exists(runs):
    add_run(runs, "other", 1, name="rainbow")
    result = report(runs, "--check", "--check-empty-runs", "False")
    assert result.code == 2
    assert all(word in result.err for word in ["dqn?tag=new", "tags: old", "rainbow", "tags: other", "CartPole-v1"])


@pytest.mark.parametrize(
    ("flags", "code"),
    [
        ([], 2),
        (["--check-empty-runs", "False"], 0),
        (["--no-check-empty-runs"], 0),
        (["--check_empty_runs=False", "--check"], 3),
        (["--check"], 3),
        (["--check", "--check-empty-runs"], 2),
    ],
)
def test_an_environment_without_candidate_runs(runs, flags, code):
    add_group(runs, "new")
    add_group(runs, "old", env_id="Acrobot-v1")
    assert report(runs, "--env-ids", "CartPole-v1", "Acrobot-v1", *flags).code == code


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--filters", "dqn", "--check"], "nothing to compare"),
        (["--filters", "dqn?tag=old", "dqn", "--baseline", "typo"], "no filter has that tag"),
        (["--filters", "?we=a"], "no experiment follows"),
        (["--filters", "?we=a", "dqn", "?we=b", "dqn"], "needs its own --filters"),
        (["--filters", "?entity=a", "dqn"], "unknown key 'entity'"),
        (["--filters", "?metric=a&metric=b", "dqn", "--filters", "dqn"], "as many metrics"),
        (["--filters", "dqn", "--lower-is-better", "loss"], "not among the report's metrics"),
        (["--filters", "dqn", "--group-by", "total-timestep"], "did you mean total_timesteps?"),
        (["--filters", "?xaxis=epoch", "dqn"], "no x axis"),
        (["--filters", "dqn?old"], "cannot read the filter"),
        (["--filters", "dqn", "--env-ids", "A", "--env-ids", "B"], "once for each --filters"),
        (["--filters", "dqn", "--env-ids", "Pong-v5", "PongNoFrameskip-v4"], "one environment twice"),
        (["--filters", "dqn", "--return-tolerance", "nan"], "neither a percentage"),
        (["--filters", "dqn", "--ncols", "0"], "1 or more"),
        (["--filters", "dqn", "--runs-dir", "no-such-folder"], "not a folder"),
    ],
)
def test_bad_input_is_refused_by_name(runs, words, cause):
    result = call(rlops.main, "--runs-dir", runs, "--output-filename", runs / "out", *words)
    assert result.code == 2
    assert cause in result.err


def edit_json(**changes):
    def spoil(folder):
        (folder / "run.json").write_text(json.dumps(json.loads((folder / "run.json").read_text()) | changes))

    return spoil


def halve(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (edit_json(status="running"), "status is running"),
        (edit_json(status="interrupted"), "status is interrupted"),
        (edit_json(status="failed"), "status is failed"),
        (edit_json(format=4), "format 4"),
        (edit_json(runtime_s=None), "no valid runtime_s"),
        (edit_json(config=[]), "no valid config"),
        (lambda folder: halve(folder / "run.json"), "run.json is unreadable"),
        (lambda folder: halve(event_file(folder)), "events end at step 450 of 1,000"),
        (lambda folder: event_file(folder).unlink(), "events end at step 0"),
    ],
)
def test_a_spoilt_run_is_listed_and_stays_out_of_the_means(runs, spoil, reason):
    add_group(runs, "new")
    spoil(folder := add_run(runs, "new", -1000, seed=6))
    result = report(runs, "--check")
    expected = ("failed", 1) if "status is failed" in result.out else ("no regression", 3)
    assert (scores(result), result.verdict[CARTPOLE], result.code) == (STEADY, *expected)
    assert {(entry["run"], reason in entry["reason"]) for entry in result.json["left_out"]} == {(str(folder), True)}
    assert reason in result.out


def test_an_unreadable_run_is_noticed_whatever_its_name(tmp_path):
    add_group(tmp_path, "old", env_id="lab/Maze-v0")
    add_group(tmp_path, "new", env_id="lab/Maze-v0")
    halve(add_run(tmp_path, "new", 0, seed=6, env_id="lab/Maze-v0") / "run.json")
    (tmp_path / "renamed").mkdir()
    (tmp_path / "renamed" / "run.json").touch()
    result = report(tmp_path, "--env-ids", "lab/Maze-v0", "--check")
    assert result.code == 3
    assert f"Left out {tmp_path / 'renamed'}" in result.err


def test_a_non_finite_score_is_left_out(runs):
    add_group(runs, "new", [*STEADY, float("nan")])
    result = report(runs, "--check")
    assert (scores(result), result.code) == (STEADY, 3)
    assert "not finite" in result.out


def test_a_failed_baseline_run_is_listed_but_passes(runs):
    add_group(runs, "new")
    add_run(runs, "old", 0, seed=6, status="failed")
    result = report(runs, "--check")
    assert (len(result.json["left_out"]), result.code) == (1, 0)


@pytest.mark.slow
def test_a_report_of_nothing_but_failed_runs(tmp_path):
    for tag in ("old", "new"):
        add_run(tmp_path, tag, 0, status="failed")
    result = report(tmp_path, "--check", "--report", draw="svg")
    assert (set(result.verdict.values()), result.code) == ({"inconclusive"}, 3)


def test_a_file_that_lost_its_last_bytes_still_counts(runs):
    path = event_file(add_group(runs, "new")[0])
    path.write_bytes(path.read_bytes()[:-7])
    result = report(runs, "--check")
    assert (scores(result), result.code) == (STEADY, 0)
    assert "cut short" in result.out


def test_a_repeated_seed_counts_once_by_its_newest_finished_run(runs):
    add_run(runs, "new", 1, seed=1)
    add_run(runs, "new", 2, seed=2, status="failed")
    add_group(runs, "new")
    result = report(runs, "--check")
    assert (scores(result), len(result.json["left_out"]), result.code) == (STEADY, 2, 0)
    add_run(runs, "new", 3, seed=3, status="failed")
    assert report(runs, "--check").code == 1


@pytest.mark.parametrize(("seed", "status"), [(1, "finished"), (9, "finished"), (1, "failed")])
def test_a_smoke_test_replaces_nothing_and_is_in_no_mean(tmp_path, seed, status):
    for tag in ("old", "new"):
        add_group(tmp_path, tag, [500] * 5, config={"total_timesteps": 500_000})
    add_run(tmp_path, "new", 20, seed, config={"total_timesteps": 2000}, status=status)
    result = report(tmp_path, "--check")
    assert (scores(result), result.code) == ([500] * 5, 0)
    assert read(result, ".csv").endswith(",500.00 ± 0.00\n") and r"& 500.00 $\pm$ 0.00 \\" in read(result, ".tex")
    assert "its budget is 2,000 steps" in result.json["left_out"][0]["reason"]


def test_a_smoke_test_hides_no_failure_and_a_longer_run_under_way_hides_no_result(runs):
    add_run(runs, "new", 0, seed=6, status="failed")
    add_run(runs, "new", 20, seed=6, config={"total_timesteps": 100})
    add_group(runs, "new")
    add_run(runs, "old", 0, seed=1, config={"total_timesteps": 9000}, status="running")
    result = report(runs, "--check")
    assert (scores(result), result.entry[CARTPOLE]["baseline_values"], result.code) == (STEADY, STEADY, 1)


@pytest.mark.parametrize(("settings", "kept"), [({}, [3]), ({"minutes": 15}, [1, 2, 3])])
def test_a_short_run_without_a_budget_counts_only_if_it_was_timed_to_a_target(runs, settings, kept):
    for seed, steps in enumerate([100, 400, 1000], 1):
        config = {"env_id": "CartPole-v1", "exp_name": "dqn", "seed": seed, "total_timesteps": None} | settings
        events = synthetic_runs.encode(synthetic_runs.episodes([seed] * 20, steps, 60, seed))
        synthetic_runs.write_run(runs, config, events, seed, tags=["new"], runtime_s=60, global_step=steps)
    assert scores(report(runs)) == kept


def test_runs_of_other_code_in_one_mean_are_named(runs):
    for seed in (1, 2):
        add_run(runs, "new", 1, seed, modules={"maze": {"path": "maze.py", "sha256": str(seed)}})
    assert "its runs differ in module maze" in report(runs).out


def test_a_seed_that_one_environment_lacks_is_missing(tmp_path):
    for tag, env_id, seeds in [("old", "A-v0", 6), ("old", "B-v0", 6), ("new", "A-v0", 6), ("new", "B-v0", 5)]:
        add_group(tmp_path, tag, [100] * seeds, env_id=env_id)
    result = report(tmp_path, "--check")
    assert (set(result.verdict.values()), result.code) == ({"no regression"}, 3)
    assert "B-v0: no run of seed 6" in result.out


def test_groups_that_share_runs_prove_nothing(runs):
    add_group(runs, "new")
    result = report(runs, filters=["dqn", "dqn?tag=new"])
    assert result.verdict[CARTPOLE] == "inconclusive"


@pytest.mark.parametrize(
    ("asked", "expected"), [("Pong-v5", [1, 2, 5]), ("PongNoFrameskip-v4", [1, 2, 5]), ("ALE/Pong-v5", [3, 4])]
)
def test_sticky_and_non_sticky_runs_never_mix(tmp_path, asked, expected):
    played = [
        ("Pong-v5", None),
        ("PongNoFrameskip-v4", None),
        ("ALE/Pong-v5", None),
        ("Pong-v5", 0.25),
        ("ALE/Pong-v5", 0),
    ]
    for seed, (env_id, sticky) in enumerate(played, 1):
        kwargs = json.dumps({} if sticky is None else {"repeat_action_probability": sticky})
        for tag in ("old", "new"):
            add_run(tmp_path, tag, seed, seed, env_id, config={"env_kwargs": kwargs})
    assert scores(report(tmp_path, "--env-ids", asked), (asked, "return")) == expected


@pytest.mark.parametrize(("other", "expected"), [("Hopper-v5", "no regression"), ("ALE/Hopper-v5", "inconclusive")])
def test_env_ids_go_with_filters_by_position(tmp_path, other, expected):
    add_group(tmp_path, "old", env_id="Hopper-v4")
    add_group(tmp_path, "new", env_id=other)
    flags = ["--env-ids", "Hopper-v4", "--filters", "dqn?tag=new", "--env-ids", other]
    assert report(tmp_path, *flags, filters=["dqn?tag=old"]).verdict["Hopper-v4", "return"] == expected


def test_cleanrls_own_folders(tmp_path):
    for seed, steps in [(1, 9_900), (3, 9_950), (8, 6_000)]:
        add_cleanrl_run(tmp_path, seed, steps)
    result = report(tmp_path, filters=["dqn_atari?tau=1"])
    assert read(result, ".csv").splitlines()[1] == "ALE/Pong-v5,2.00 ± 1.00"
    assert read(result, "_runtimes.csv").splitlines()[1] == "ALE/Pong-v5,2"
    assert "unfinished" in result.json["left_out"][0]["reason"]


@pytest.mark.parametrize("stray", ["tfevents.tar.gz", "run.json"])
def test_a_stray_file_hides_no_run_beside_it(stray, tmp_path):
    add_group(tmp_path / "copied", "old")
    (tmp_path / "copied" / stray).write_text("{}")
    assert sum(not run.problem and run.tags == ["old"] for run in LocalRuns([tmp_path]).runs) == 5


def test_a_score_rests_on_an_episode_of_each_environment(tmp_path):
    folder = add_run(tmp_path, "old", [0] * 4 + [10, 20, 30, 60], config={"num_envs": 4})
    assert Result.of(read_run(folder), "charts/episodic_return", "global_step").score == 30


def test_a_horizon_that_differs_from_the_total_is_a_setting(tmp_path):
    runs = [read_run(add_run(tmp_path, "old", 1, horizon=horizon)) for horizon in (1000, 100_000)]
    assert mixed_settings([Result.of(run, "charts/episodic_return", "global_step") for run in runs]) == ["horizon"]
