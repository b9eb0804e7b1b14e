"""The real W&B client, against a stand-in on loopback."""

import pytest
import wandb
from made_up_runs import STEADY, call, read, with_verdicts
from wandb.sdk.lib.service.service_connection import WandbApiFailedError
from wandb_stand_in import remote_run, serving

from benchmark import rlops
from cleanrl_scripts.runtime.storage.formats import AS_MADE

METRIC = "charts/episodic_return"
HEAD = f"?we=openrlbenchmark&wpn=cleanrl&ceik=env_id&cen=exp_name&metric={METRIC}"
RETURN, RUNTIME = ("Pong-v5", "return"), ("Pong-v5", "runtime")


@pytest.fixture(scope="module")
def shared_server(tmp_path_factory):
    with pytest.MonkeyPatch.context() as monkeypatch, serving(tmp_path_factory.mktemp("wandb"), monkeypatch) as server:
        yield server


@pytest.fixture
def server(shared_server, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shared_server.runs.clear()
    shared_server.asked.clear()
    return shared_server


def rows(returns, seconds=600):
    return [
        {"global_step": 1000 * number / len(returns), "_runtime": seconds * number / len(returns), METRIC: value}
        for number, value in enumerate(returns, 1)
    ]


def add(server, tag, seed, history, env_id="Pong-v5", **options):
    config = {"exp_name": "dqn", "env_id": env_id, "seed": seed, "runs_dir": "runs"}
    server.runs.append(remote_run(f"run{len(server.runs)}", config, [tag], history, **options))


def report(*flags, filters=(HEAD, "dqn?tag=old", "dqn?tag=new")):
    return with_verdicts(call(rlops.main, "--filters", *filters, "--env-ids", "Pong-v5", *flags), "compare")


@pytest.mark.parametrize("flags", [[], ["--no-scan-history"]])
def test_a_slowdown_is_found(server, flags):
    for seed, score in enumerate(STEADY):
        add(server, "old", seed, rows([0, score]), env_id="PongNoFrameskip-v4")
        add(server, "new", seed, rows([0, score], seconds=1200))
    add(server, "new", 9, rows([0, 0]), env_id="ALE/Pong-v5")
    result = report("--check", *flags)
    assert (result.verdict[RETURN], result.verdict[RUNTIME], result.code) == ("no regression", "regression", 1)
    assert result.entry[RETURN]["candidate_values"] == STEADY


def test_runs_come_in_pages(server):
    for seed in range(120):
        add(server, "old", seed, rows([seed]), state="crashed" if seed % 59 else "finished")
    result = report(filters=[HEAD, "dqn"])
    assert server.asked.count("Runs") == 3
    assert "59.00 ± 48.17" in read(result, ".csv")
    assert len(result.json["left_out"]) == 117


def test_a_scan_reads_on_past_an_empty_page(server):
    history = rows(list(range(20)))
    add(server, "old", 1, [*history[:10], *[None] * 25_000, *history[10:]])
    assert "9.50 ± 0.00" in read(report("--scan-history", filters=[HEAD, "dqn"]), ".csv")
    assert server.asked.count("SampledHistoryPage") + server.asked.count("HistoryPage") >= 3


def test_every_row_is_read_and_a_sample_is_called_one(server):
    add(server, "old", 1, rows(list(range(3000))))
    assert "only a sample" in report("--no-scan-history", filters=[HEAD, "dqn"]).out
    assert "2949.50 ± 0.00" in read(report(filters=[HEAD, "dqn"]), ".csv")


@pytest.mark.parametrize("flags", [[], ["--no-scan-history"]])
def test_runs_with_empty_replies_or_another_state_are_listed(server, flags):
    add(server, "old", 1, rows([5]))
    add(server, "new", 1, [])
    add(server, "new", 2, [{"global_step": 1, "_runtime": 1, "losses/td_loss": 1}])
    add(server, "new", 3, rows([5]), state="running")
    add(server, "new", 4, rows(["NaN"]))
    result = report("--check", *flags)
    reasons = [entry["reason"] for entry in result.json["left_out"]]
    assert reasons == [f"its final {METRIC} is not finite", "its state is running", *[f"it logged no {METRIC}"] * 2]
    assert result.code == 3


def test_rows_after_a_checkpoint_give_way_to_the_resumed_ones(server):
    add(server, "old", 1, rows([1, 1, 900, 900, 900])[:4] + rows([0, 0, 6, 6, 6])[2:])
    assert "4.00 ± 0.00" in read(report("--scan-history", filters=[HEAD, "dqn"]), ".csv")


def test_users_and_settings_filter_on_the_server(server):
    for seed, user in enumerate(["a", "a", "b"], 1):
        add(server, "old", seed, rows([seed]), user=user)
    assert "2.00 ± 0.00" in read(report(filters=[HEAD, "dqn?user=a&seed=2&seed=3"]), ".csv")


def test_other_gpus_are_marked(server):
    add(server, "old", 1, rows([1]), metadata={"gpu": "A100"})
    add(server, "new", 1, rows([1]), metadata={"gpu": "H100"})
    assert "different hardware: device A100 against H100" in report().entry[RUNTIME]["notes"]


@pytest.mark.parametrize(
    ("filters", "cause"),
    [([HEAD, "dqn?tag=new"], "tags: old"), (["?we=a&wpn=b", "dqn"], "cannot list the runs of a/b"), (["dqn"], "?we=")],
)
def test_a_filter_that_matches_nothing(server, filters, cause):
    add(server, "old", 1, rows([1]))
    result = report(filters=filters)
    assert result.code == 2
    assert cause in result.err


@pytest.mark.parametrize(("method", "code"), [("runs", 2), ("scan_history", 3), ("history", 3)])
def test_a_failing_service_is_no_regression(server, monkeypatch, method, code):
    def fail(*_, **__):
        raise WandbApiFailedError("the service is down")

    for tag in ("old", "new"):
        add(server, tag, 1, rows([1]))
    monkeypatch.setattr(wandb.Api if method == "runs" else wandb.apis.public.Run, method, fail)
    result = report("--check", "--scan-history", method == "scan_history")
    assert (result.code, "the service is down" in result.out + result.err) == (code, True)


def test_a_run_from_before_a_flag_matches_the_value_that_it_was_made_with(server, monkeypatch):
    monkeypatch.setitem(AS_MADE, "later_flag", False)
    for seed, config in enumerate([{}, {"later_flag": False}, {"later_flag": True}]):
        add(server, "old", seed, rows([seed]))
        server.runs[-1]["config"] |= config | {"checkpoint_seconds": 1800}
    assert "0.50 ± 0.50" in read(report(filters=[HEAD, "dqn?later_flag=False"]), ".csv")


def test_a_tracked_runs_secrets_stay_out_of_the_report(server):
    for tag, kwargs in [("old", '{"api_key": "FAKE1"}'), ("new", "{}")]:
        add(server, tag, 1, rows([1]))
        server.runs[-1]["config"]["env_kwargs"] = kwargs
    result = report(filters=[HEAD, 'dqn?env_kwargs={"api_key": "FAKE1"}', "dqn?tag=new"])
    assert (result.code, "<secret>" in result.out, "FAKE" in result.out) == (0, True, False)


def test_a_short_run_that_states_no_budget_is_in_no_mean(server):
    for seed, history in enumerate([rows([5] * 10), rows([5] * 10)[:9], rows([0] * 10)[:2]]):
        add(server, "old", seed, history)
    assert "5.00 ± 0.00" in read(report(filters=[HEAD, "dqn"]), ".csv")
