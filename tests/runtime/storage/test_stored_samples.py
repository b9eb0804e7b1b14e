"""What each release stored still opens. The samples are never regenerated; a new format adds new ones.

Each is a tiny run, whose large weight arrays were set to a repeating pattern so that the archive is small.
`format-N` has a run of each script with a kept checkpoint, less its copy of the script, and a few special ones.
From format 3 on, it has only the runs that show what the format added, each with its copy of the script.
The runs in `format-1-options` use the flags that change what is stored, and each has what that release made of it in
expected.json.
`release-VERSION` has a run of every script with its copy of the script, as tests/samples/make_release.py makes them.
"""

import importlib
import json
import tarfile
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from harness import (
    PIXEL,
    ROOT,
    checkpoint_state,
    edited,
    exits,
    loaded,
    record,
    same_weights,
    scalars,
    script,
    spy,
    weights,
)
from private_envs import KEY, URL
from safetensors.numpy import load_file
from stored_runs import IN_FORMAT_1, IN_FORMAT_2, arrays_in, contents, printed_command, run_words

from benchmark.reading.local_runs import read_run
from cleanrl_scripts.runtime.policies.policy import Policy
from cleanrl_scripts.runtime.storage.formats import FORMAT
from cleanrl_scripts.runtime.storage.headers import stored_args
from cleanrl_scripts.runtime.storage.script_fingerprints import LINEAGES

SAMPLES = ROOT / "tests" / "samples"
PLAIN = [(1, name) for name in IN_FORMAT_1] + [(2, name) for name in IN_FORMAT_2]
RELEASES = sorted(path.name.removesuffix(".tar.xz") for path in SAMPLES.glob("release-*.tar.xz"))
with tarfile.open(SAMPLES / "format-1-options.tar.xz") as options:
    OPTIONS = [member.name for member in options if member.isdir() and member.name != "dqn-tanh"]


@pytest.fixture
def unpack(cwd, monkeypatch):
    """For a user who has never opened a sample."""
    monkeypatch.setenv("XDG_CONFIG_HOME", str(cwd / "config"))

    def unpack(archive_name, name):
        with tarfile.open(SAMPLES / f"{archive_name}.tar.xz") as archive:
            members = [member for member in archive if member.name.partition("/")[0] == name]
            archive.extractall(members=members, filter="data")
        return Path(name)

    return unpack


def first_opening(module, folder, capsys, *words):
    """As a user would: a run that names a module opens by the command that its refusal prints. Returns the output."""
    config = record(folder)["config"]
    if ":" in config["env_id"] or config.get("wrappers"):
        words = printed_command(exits(2, capsys, run_words, module, list(words)))
    return opening(module, capsys, *words)


def opening(module, capsys, *words):
    run_words(module, list(words))
    out, err = capsys.readouterr()
    assert [line for line in err.splitlines() if not line.startswith("compiling")] == []
    return out


def assert_evaluates_as_stored(module, folder, capsys, *words):
    stored = record(folder)["eval_returns"]
    returns = json.loads(first_opening(module, folder, capsys, "--eval", str(folder), *words))["returns"]
    assert returns == pytest.approx(stored, rel=1e-4) if stored else len(returns) == 10


@pytest.mark.parametrize(("number", "name"), PLAIN)
def test_a_stored_run_evaluates_and_resumes(number, name, unpack, capsys, monkeypatch):
    folder, module, seen = unpack(f"format-{number}", name), script(name), {}
    stored = record(folder)
    assert stored["format"] == number
    policies = spy(monkeypatch, Policy, "reset")
    assert_evaluates_as_stored(module, folder, capsys)
    assert same_weights(module.runtime.framework.weights(policies[0][0].agent), weights(folder))

    def train(args, envs, agent, buffer, run, real=module.train):
        loaded = run.learner.snapshot().arrays | module.runtime.framework.random_state()
        saved = arrays_in(folder / "checkpoint.npz")
        seen.update({key: np.array_equal(array, loaded[key]) for key, array in saved.items()})
        numbers = checkpoint_state(folder).get("buffer", {})
        assert numbers == {key: getattr(buffer, key) for key in numbers}
        real(args, envs, agent, buffer, run)

    monkeypatch.setattr(module, "train", train)
    opening(module, capsys, "--resume", name, "--total-timesteps", str(stored["global_step"] + 40))
    assert seen and all(seen.values())
    added = 2 if "pqn" in name else 4
    assert (record(folder)["status"], record(folder)["updates"]) == ("finished", stored["updates"] + added)
    assert len(scalars(folder)["charts/episodic_return"]) == stored["global_step"] // 5 + 8


def assert_acts_as_expected(module, folder, model="model", key="action", **options):
    stored = record(folder)
    args = stored_args(module.runtime.algorithm(), stored)
    is_pixel = stored["script"] in PIXEL
    env = module.make_envs(args) if is_pixel else gym.make(args.env_id, **json.loads(args.env_kwargs))
    policy = module.load_policy(folder / f"{model}.safetensors", env, **options)
    expected = json.loads((folder / "expected.json").read_text())
    for case in expected["cases"]:
        observation = np.uint8(case["blocks"]).repeat(12, 1).repeat(12, 2) if is_pixel else case["observation"]
        action = policy(observation, **{"action_mask": np.int8(case["action_mask"])} if "action_mask" in case else {})
        np.testing.assert_allclose(action, case[key], rtol=1e-4, atol=1e-6)
    if "newest_frame_values" in expected:  # a grid of bytes from 0 to 1, which stays unscaled
        assert np.unique(env.reset(seed=0)[0][0, -1]).tolist() == expected["newest_frame_values"]


def assert_resumes_as_expected(module, folder, capsys, *words):
    expected, step = json.loads((folder / "expected.json").read_text())["resumed"], record(folder)["global_step"]
    opening(module, capsys, "--resume", str(folder), "--total-timesteps", str(expected["total_timesteps"]), *words)
    result, logged = record(folder), scalars(folder)
    assert (result["status"], result["format"], result["updates"]) == ("finished", FORMAT, expected["updates"])
    assert result["eval_returns"] == pytest.approx(expected["eval_returns"], rel=1e-4)
    for tag, rows in expected["losses"].items():
        np.testing.assert_allclose([row for row in logged[tag] if row[0] > step], rows, rtol=1e-4, err_msg=tag)


@pytest.mark.cpu
@pytest.mark.parametrize("name", OPTIONS)
def test_a_released_run_acts_evaluates_and_goes_on_as_its_release_had_it(name, unpack, capsys):
    folder = unpack("format-1-options", name)
    module = script(record(folder)["script"])
    assert_acts_as_expected(module, folder)
    if (folder / "best_model.safetensors").exists():
        assert_acts_as_expected(module, folder, "best_model", "best_action")
    assert_evaluates_as_stored(module, folder, capsys)
    if (folder / "checkpoint.npz").exists():
        assert_resumes_as_expected(module, folder, capsys)
    else:
        assert "has finished already" in opening(module, capsys, "--resume", name)
        assert "--init-from" in exits(2, capsys, run_words, module, ["--resume", name, "--total-timesteps", "9999"])


def released_runs():
    for release in RELEASES:
        with tarfile.open(SAMPLES / f"{release}.tar.xz") as archive:
            yield from ((release, member.name) for member in archive if member.isdir())


def test_the_last_release_has_a_sample_of_each_script_that_it_released():
    """So a release without samples fails here, and one whose fingerprint is dropped fails in the next test too."""
    with tarfile.open(SAMPLES / f"{RELEASES[-1]}.tar.xz") as archive:
        records = [json.load(archive.extractfile(member)) for member in archive if member.name.endswith("/run.json")]
    released = {name: texts["released"] for name, texts in json.loads(LINEAGES.read_bytes()).items()}
    sampled = {record["script"]: record["algorithm"] for record in records}
    assert sampled == {name: fingerprints[-1] for name, fingerprints in released.items() if fingerprints}


@pytest.mark.cpu
@pytest.mark.parametrize("opener", ["the stock script", "its own copy"])
@pytest.mark.parametrize(("release", "name"), list(released_runs()))
def test_a_run_of_each_release_evaluates_and_goes_on_as_that_release_had_it(release, name, opener, unpack, capsys):
    folder = unpack(release, name)
    module = script(name) if opener == "the stock script" else loaded(folder / f"{name}.py", "stored_copy")
    assert_evaluates_as_stored(module, folder, capsys)
    assert_resumes_as_expected(module, folder, capsys)


@pytest.mark.cpu
def test_a_released_variant_is_refused_by_the_stock_script_and_opened_by_its_like(unpack, capsys):
    folder, stock = unpack("format-1-options", "dqn-tanh"), script("dqn")
    before = contents(folder)
    sizes = ["--hidden-sizes", *map(str, record(folder)["config"]["hidden_sizes"])]
    for flag in ("--eval", "--resume", "--init-from"):
        assert "--allow-changed-script" in exits(2, capsys, run_words, stock, [flag, str(folder), *sizes])
    with pytest.raises(ValueError, match="differs from the one that made"):
        stock.load_policy(folder, gym.make("CartPole-v1"))
    assert contents(folder) == before

    mine = edited("dqn", "nn.ReLU(inplace=True)", "nn.Tanh()")
    assert_acts_as_expected(mine, folder, allow_changed_script=True)
    assert_evaluates_as_stored(mine, folder, capsys, "--allow-changed-script")
    assert_resumes_as_expected(mine, folder, capsys, "--allow-changed-script")


def test_a_stored_copy_of_a_script_resumes_its_run(unpack, capsys, monkeypatch):
    folder = unpack("format-2", "dqn-variant")
    assert "variant.py" in exits(2, capsys, run_words, script("dqn"), ["--resume", str(folder)])
    monkeypatch.syspath_prepend(folder.absolute())
    first_opening(importlib.import_module("variant"), folder, capsys, "--resume", str(folder))
    result = record(folder)
    assert (result["status"], result["updates"], result["config"]["bonus"]) == ("finished", 10, 0.5)
    assert "resumed_with" not in result


def test_a_stored_learner_is_extended(unpack, capsys):
    folder, module = unpack("format-2", "sac_continuous-finished"), script("sac_continuous")
    first_opening(module, folder, capsys, "--resume", str(folder), "--total-timesteps", "260")
    assert record(folder)["updates"] == 2 + 4
    assert arrays_in(folder / "learner.npz")["agent/critic_optimizer/0/step"] == 2 + 4


def test_a_stored_run_with_secrets_asks_for_them(unpack, capsys):
    folder, module = unpack("format-2", "dqn-secret"), script("dqn")
    assert "<secret> filled in" in exits(2, capsys, run_words, module, ["--eval", str(folder)])
    secrets = json.dumps({"api_key": KEY, "url": URL})
    words = ["--eval", str(folder), "--env-id", record(folder)["config"]["env_id"], "--env-kwargs", secrets]
    assert json.loads(opening(module, capsys, *words))["returns"] == record(folder)["eval_returns"]


def test_a_stored_model_that_was_made_alone_is_played(unpack, capsys):
    folder = unpack("format-2", "dqn-alone")
    expected = json.loads((folder / "expected.json").read_text())["eval_returns"]
    out = opening(script("dqn"), capsys, "--eval", str(folder), "--allow-changed-script")
    assert json.loads(out)["returns"] == expected


@pytest.mark.cpu
@pytest.mark.parametrize("name", ["sac_her", "dqn_atari", "dqn_jax"])
def test_a_stopped_extension_of_format_3_has_its_finished_run_and_goes_on(name, unpack, capsys):
    folder = unpack("format-3", name)
    module = loaded(folder / f"{name}.py", "stored_copy")
    assert (record(folder)["format"], record(folder)["status"]) == (3, "interrupted")
    assert_evaluates_as_stored(module, folder / "finished", capsys)
    assert read_run(folder).history("charts/episodic_return", "").final_step == 200
    assert_resumes_as_expected(module, folder, capsys)
    assert len(scalars(folder)["charts/episodic_return"]) == 300 // 5 and not (folder / "finished").exists()


def test_an_upload_of_format_3_starts_a_run_with_its_critics(unpack, monkeypatch):
    folder = unpack("format-3", "upload")
    module, config = script("sac_continuous"), record(folder)["config"]
    calls, flags = spy(monkeypatch, module, "train"), {name: config[name] for name in ("env_id", "env_kwargs")}
    module.main(module.Args(init_from=str(folder), hidden_sizes=(8,), total_timesteps=4, eval_episodes=0, **flags))
    stored = load_file(folder / "critics.safetensors")
    critics = module.runtime.framework.weights(calls[0][2], "critics")
    assert critics and all(np.array_equal(array, stored[f"agent/critics/{name}"]) for name, array in critics.items())
