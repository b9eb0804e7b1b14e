"""Reports on runs that differ in --vectorize or in --demonstrations."""

import pytest
from made_up_runs import STEADY, add_cleanrl_run, add_group, add_run, read, report

from benchmark.common import atari_ids

POOL = {"vectorize": "envpool"}
LOWER = [score - 50 for score in STEADY]


def sides(result, env_id):
    entry = result.entry[env_id, "return"]
    return entry["baseline_values"], entry["candidate_values"]


@pytest.mark.parametrize("env_id", ["Pong-v5", "ALE/Pong-v5", "PongNoFrameskip-v4"])
@pytest.mark.parametrize("named", [False, True])
def test_envpools_atari_is_a_task_of_its_own(tmp_path, env_id, named):
    for tag in ("old", "new"):
        add_group(tmp_path, tag, env_id=env_id)
        add_group(tmp_path, tag, LOWER, env_id=env_id, config=POOL)
    result = report(tmp_path, "--check", *["--env-ids", env_id] * named)
    assert sides(result, env_id) == (STEADY, STEADY) and sides(result, f"EnvPool/{env_id}") == (LOWER, LOWER)
    assert (result.code, result.json["left_out"]) == (0, [])


@pytest.mark.parametrize("flags", [[], ["--env-ids", "Pong-v5"]])
def test_envpools_atari_is_never_judged_against_ales(tmp_path, flags):
    add_group(tmp_path, "old", env_id="Pong-v5")
    add_group(tmp_path, "new", env_id="Pong-v5", config=POOL)
    grouped = report(tmp_path, "--check", "--group-by", "vectorize", *flags, filters=["dqn"])
    for result in (report(tmp_path, "--check", *flags), grouped):
        assert (result.code, set(result.verdict.values()), result.json["iqm"]) == (3, {"inconclusive"}, [])
        assert sides(result, "Pong-v5") == (STEADY, []) and sides(result, "EnvPool/Pong-v5") == ([], STEADY)
    assert grouped.json["ranking"] == []


def test_ids_that_are_matched_by_position_do_not_make_them_one_task(tmp_path):
    add_group(tmp_path, "old", env_id="Pong-v5")
    add_group(tmp_path, "new", env_id="Pong-v5", config=POOL)
    flags = ["--env-ids", "Pong-v5", "--filters", "dqn?tag=new", "--env-ids", "EnvPool/Pong-v5"]
    entry = report(tmp_path, *flags, filters=["dqn?tag=old"]).entry["Pong-v5", "return"]
    assert (entry["verdict"], entry["notes"]) == ("inconclusive", ["EnvPool's game against ALE's"])


@pytest.mark.parametrize(
    ("theirs", "ours", "is_judged"),
    [
        ("Pong-v5", "Pong-v5", False),
        ("Pong-v5", "EnvPool/Pong-v5", True),
        ("PongNoFrameskip-v4", "Pong-v5", True),
        ("PongNoFrameskip-v4", "EnvPool/Pong-v5", False),
    ],
)
def test_cleanrls_runs_with_envpools_spelling_are_judged_only_against_envpools(tmp_path, theirs, ours, is_judged):
    for seed in range(1, 6):
        add_cleanrl_run(tmp_path, seed, 10_000, env_id=theirs)
    add_group(tmp_path, "new", env_id="Pong-v5", config=POOL if atari_ids.is_envpools(ours) else {})
    flags = ["--env-ids", theirs, "--filters", "dqn?tag=new", "--env-ids", ours]
    entry = report(tmp_path, *flags, filters=["dqn_atari"]).entry[theirs, "return"]
    assert ("EnvPool's game against ALE's" not in entry["notes"]) == is_judged
    assert entry["verdict"] == ("improvement" if is_judged else "inconclusive")


def test_the_id_that_a_sweep_was_given_finds_its_runs_in_envpool(tmp_path):
    for tag in ("old", "new"):
        add_group(tmp_path, tag, env_id="Pong-v5", config=POOL)
    (add_run(tmp_path, "new", 1, seed=6, env_id="Pong-v5", config=POOL) / "run.json").write_text("{")
    result = report(tmp_path, "--env-ids", "Pong-v5")
    assert {env_id for env_id, _ in result.verdict} == {"EnvPool/Pong-v5", None}
    assert result.verdict["EnvPool/Pong-v5", "return"] == "no regression" and result.json["failed_or_missing"]
    assert atari_ids.spellings("EnvPool/Pong-v5") == atari_ids.spellings("Pong-v5")  # which is what W&B is asked for


@pytest.mark.parametrize("env_id", ["CartPole-v1", "HalfCheetah-v5"])
def test_on_other_tasks_each_kind_of_vector_gets_a_verdict(tmp_path, env_id):
    for kind, scores in [("single", STEADY), ("native", STEADY), ("envpool", LOWER)]:
        add_group(tmp_path, "all", scores, env_id=env_id, config={"vectorize": kind})
    filters = [f"dqn?vectorize={kind}" for kind in ("single", "native", "envpool")]
    verdicts = report(tmp_path, "--env-ids", env_id, filters=filters).json["verdicts"]
    assert [entry["verdict"] for entry in verdicts if entry["metric"] == "return"] == ["no regression", "regression"]


def test_a_run_that_lacks_the_flags_has_their_defaults(tmp_path):
    add_group(tmp_path, "old")
    add_group(tmp_path, "new", config={"vectorize": "auto", "demonstrations": None, "demonstration_share": 0.5})
    settings = "vectorize=auto&demonstrations=None&demonstration_share=0.5"
    result = report(tmp_path, "--check", filters=[f"dqn?tag={tag}&{settings}" for tag in ("old", "new")])
    assert result.code == 0 and "that differ" not in result.out


def test_demonstrations_make_columns_and_other_episodes_under_one_name_are_shown(tmp_path):
    add_group(tmp_path, "none")
    for tag, digest in [("old", "a" * 64), ("new", "b" * 64)]:
        add_group(tmp_path, tag, config={"demonstrations": "cars-v0"}, demonstrations={"sha256": digest})
    grouped = report(tmp_path, "--group-by", "demonstrations", filters=["dqn"])
    assert read(grouped, ".csv").startswith(",demonstrations=None,demonstrations=cars-v0\n")
    (row,) = (line for line in report(tmp_path).out.splitlines() if "demonstrated episodes" in line)
    assert "a" * 12 in row and "b" * 12 in row
