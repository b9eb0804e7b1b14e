"""--demonstrations, from data sets that Minari has written."""

import json
import re
import shlex
import shutil
import signal
import sys
from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import gymnasium as gym
import minari
import numpy as np
import pytest
from harness import ROOT, each, edited, exits, only_run, record, resume, same_weights, script, spy, tiny_args, weights
from minari.data_collector import EpisodeBuffer
from toy_envs import Toy

from cleanrl_scripts.runtime.demonstrations.mixed_buffer import MixedBuffer
from cleanrl_scripts.runtime.flags.command_line import parse_command_line
from cleanrl_scripts.runtime.hub_upload.redaction import public_header

pytestmark = [pytest.mark.usefixtures("cwd"), pytest.mark.filterwarnings("ignore::UserWarning:minari")]
SET = "shown-v0"
MARK = 7.0  # the reward of a demonstrated step; the toy environment's own is 1
CLIPPING = 'gymnasium.wrappers:ClipReward={"max_reward": 0.5}'


class Reach(gym.Env):
    """A goal task whose reward needs `info`."""

    observation_space = gym.spaces.Dict(
        {key: gym.spaces.Box(-9, 9, (1,)) for key in ("observation", "achieved_goal", "desired_goal")}
    )
    action_space = gym.spaces.Box(-1, 1, (1,))

    def show(self):
        place = np.float32([self.place])
        observation = {"observation": place, "achieved_goal": place, "desired_goal": np.float32([8])}
        return observation, {"cost": self.cost, "robot": {"name": "arm", "joints": np.zeros(2)}}

    def reset(self, *, seed=None, options=None):
        self.place, self.cost, self.age = 0.0, 0.0, 0
        return self.show()

    def step(self, action):
        self.place, self.cost, self.age = self.place + float(action[0]), float(action[0] == 1) * MARK, self.age + 1
        observation, info = self.show()
        reward = self.compute_reward(observation["achieved_goal"], observation["desired_goal"], info)
        return observation, reward, False, self.age == 5, info

    def compute_reward(self, achieved, desired, info):
        return float(abs(achieved[0] - desired[0]) < 0.5) - info["cost"]


gym.register("ReachWithCost-v0", Reach, disable_env_checker=True)


@pytest.fixture(autouse=True)
def own_data_sets(cwd, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(cwd / "sets"))


def train(name="dqn", toy=None, **flags):
    module = script(name) if isinstance(name, str) else name
    flags = {"demonstrations": SET, "eval_episodes": 0} | flags
    return module.main(module.Args(**vars(tiny_args(module.runtime.algorithm().name, toy, **flags))))


def refusal(capsys, *args, **flags):
    message = exits(2, capsys, train, *args, **flags)
    assert not Path("runs").exists()
    return message


def stacked(rows):
    return {key: stacked([row[key] for row in rows]) for key in rows[0]} if isinstance(rows[0], dict) else list(rows)


def play(env, act=None, seed=0):
    env.action_space.seed(seed)
    observation, info = env.reset(seed=seed)
    rows = {"observations": [deepcopy(observation)], "infos": [info], "actions": [], "rewards": []}
    rows |= {"terminations": [], "truncations": []}
    while not rows["actions"] or not (rows["terminations"][-1] or rows["truncations"][-1]):
        action = act(env) if act else env.action_space.sample()
        observation, reward, terminated, truncated, info = env.step(action)
        step = deepcopy(observation), info, action, reward, terminated, truncated
        for values, value in zip(rows.values(), step, strict=True):
            values.append(value)
    return rows


def write(env, act=None, infos=False, spoil=None, name=SET):
    """Three episodes, without a record of their environment. `spoil` may change the last."""
    episodes = [play(env, act, seed) for seed in range(3)]
    for rows in episodes:
        rows.update(observations=stacked(rows["observations"]), infos=stacked(rows["infos"]) if infos else None)
    if spoil:
        spoil(episodes[-1])
    spaces = {"observation_space": env.observation_space, "action_space": env.action_space}
    minari.create_dataset_from_buffers(name, [EpisodeBuffer(**rows) for rows in episodes], **spaces)
    return episodes


def collect(env):
    env = minari.DataCollector(env)
    play(env)
    env.create_dataset(SET)
    env.close()


def kept(folder):
    with np.load(folder / "demonstrations.npz", allow_pickle=False) as saved:
        return dict(saved)


def end_to_end(episodes, name):
    return np.concatenate([rows[name] for rows in episodes])


def with_metadata(change):
    path = Path("sets", SET, "data", "metadata.json")
    metadata = json.loads(path.read_text())
    change(metadata)
    path.write_text(json.dumps(metadata))


@each(["dqn", "dqn_jax", "sac_continuous", "sac_continuous_jax", "td3_continuous"])
def test_every_batch_has_its_share_long_after_the_ring_has_wrapped(name, monkeypatch):
    write(Toy(action="discrete" if "dqn" in name else "box", reward=MARK))
    updates = spy(monkeypatch, script(name).Agent, "update_many" if name == "sac_continuous_jax" else "update")
    folder = train(name, demonstration_share=0.25, buffer_size=8, gradient_steps=8)
    rewards = np.concatenate([call[1].returns if "sac" in name else call[1].rewards for call in updates]).reshape(-1, 8)
    assert len(rewards) == record(folder)["updates"] == 80
    assert (len(updates) < 80) == ("jax" in name)  # which takes several batches in a call
    assert ((rewards == MARK).sum(1) == 2).all() and ((rewards == 1).sum(1) == 6).all()


class Rows(NamedTuple):
    values: np.ndarray


class Constant:
    def __init__(self, value):
        self.value, self.calls = value, []

    def __len__(self):
        return 5

    def sample(self, batch_size, *others, **named):
        self.calls.append((batch_size, others, named))
        return Rows(np.full((batch_size, 2), self.value))


@pytest.mark.parametrize(
    ("share", "size", "expected"),
    [(0.5, 8, [0, 0, 1, 1] * 2), (0.5, 6, [0, 0, 0, 1, 1, 1]), (0, 4, [0] * 4), (1, 8, [1] * 8)],
)
def test_sample_goes_to_both_buffers_and_all_else_to_the_runs(share, size, expected):
    own, shown = Constant(0), Constant(1)
    mixed = MixedBuffer(own, shown, batch_size=4, share=share)
    assert mixed.sample(size, "rng", goals=3).values.tolist() == [[value] * 2 for value in expected]
    assert all(count and rest == [("rng",), {"goals": 3}] for count, *rest in own.calls + shown.calls)
    mixed.value = 9
    assert (mixed.value, own.value, shown.value, len(mixed)) == (9, 9, 1, 5)


def test_a_share_of_0_is_a_run_without_them(capsys):
    write(Toy(reward=MARK))
    flags = {"normalize_observations": True, "demonstration_share": 0}
    assert same_weights(weights(train(**flags)), weights(train(demonstrations=None, **flags)))
    assert capsys.readouterr().err.count("--demonstration-share does nothing") == 1


@pytest.mark.parametrize("truncate", [False, True])
def test_stacks_and_endings_are_those_of_the_runs_own_steps(truncate):
    toy = {"lengths": [2, 4, 3], "truncate": truncate, "observation": "matrix"}
    write(Toy(**toy))
    folder = train(toy=toy, frame_stack=3, num_envs=1, async_envs=truncate, total_timesteps=9, keep_checkpoint=True)
    shown = kept(folder)
    assert shown["ended"].nonzero()[0].tolist() == [1, 5, 8]
    with np.load(folder / "checkpoint.npz") as saved:
        for name in ("observations", "next_observations"):
            assert np.array_equal(shown[name], saved[f"buffer/{name}/0"][:9, 0])
    assert np.array_equal(shown["terminated"], shown["ended"] & (not truncate))


def test_a_dict_is_flattened_in_the_environments_order():
    episodes = write(Toy(observation="dict-reordered"))
    first = {key: values[0] for key, values in episodes[0]["observations"].items()}
    expected = gym.spaces.flatten(Toy(observation="dict").observation_space, first)
    assert np.allclose(kept(train(toy={"observation": "dict"}))["observations"][0], expected)


@pytest.mark.parametrize("action", ["skewed", "box64", "tiny", "huge"])
def test_continuous_actions_are_the_inverse_of_the_scripts_scaling(action):
    env = Toy(action=action)
    low, high = env.action_space.low, env.action_space.high
    episodes = write(env, spoil=lambda rows: rows.update(actions=[low, high, *rows["actions"][2:]]))
    expected = 2 * (end_to_end(episodes, "actions") - low) / (high - low) - 1
    found = kept(train("td3_continuous", {"action": action}, total_timesteps=4))["actions"]
    assert np.allclose(found, expected.reshape(15, -1), atol=1e-5) and np.abs(found).max() <= 1


def test_an_edited_scaling_is_inverted_too_or_refused(capsys):
    recorded = end_to_end(write(Toy(action="box")), "actions")
    shares = "shares = (actions.reshape(-1, *space.shape) + 1) / 2"
    narrow = edited("td3_continuous", shares, shares.replace("(actions", "(0.1 * actions"), to="narrow")
    assert "no action in [-1, 1]" in refusal(capsys, narrow)
    cubed = edited("td3_continuous", shares, shares.replace("(actions", "(-(actions**3)"))
    assert np.allclose(kept(train(cubed, total_timesteps=4))["actions"], -np.cbrt(recorded), atol=1e-4)


def test_discrete_actions_are_numbered_as_the_agents_are():
    recorded = end_to_end(write(Toy(action="offset")), "actions")
    assert np.array_equal(kept(train(toy={"action": "offset"}))["actions"], recorded + 1)
    for action, weights_of_parts, start in [("multi", [6, 2, 1], [-1, 0, 5]), ("binary", [4, 2, 1], 0)]:
        episodes = write(gym.make("odd_envs:Quirky-v0", action=action), name=f"{action}-v0")
        flags = {"env_id": "odd_envs:Quirky-v0", "env_kwargs": json.dumps({"action": action})}
        found = kept(train(demonstrations=f"{action}-v0", **flags))["actions"]
        assert np.array_equal(found, (end_to_end(episodes, "actions") - start) @ weights_of_parts)


def legal(env):
    return env.unwrapped.mask().argmax() + 1


@pytest.mark.parametrize("where", ["info", "dict"])
def test_masks_follow_the_observations(where):
    write(gym.make("odd_envs:Masks-v0", where=where), legal, infos=where == "info")
    shown = kept(train(env_id="odd_envs:Masks-v0", env_kwargs=json.dumps({"where": where})))
    assert shown["observations"][:4, -3:].argmin(1).tolist() == [0, 1, 2, 0]
    assert shown["next_observations"][:4, -3:].argmin(1).tolist() == [1, 2, 0, 1]


def test_missing_masks_and_forbidden_actions_are_refused(capsys):
    env, flags = gym.make("odd_envs:Masks-v0"), {"env_id": "odd_envs:Masks-v0"}
    write(env, legal)
    assert "record_infos=True" in refusal(capsys, **flags)
    write(env, legal, infos=True, spoil=lambda rows: rows.update(actions=[1] * 4), name="illegal-v0")
    assert "episode 2 has an action that its mask forbids" in refusal(capsys, demonstrations="illegal-v0", **flags)


def test_they_are_normalised_by_statistics_that_have_seen_them(monkeypatch):
    env = gym.wrappers.TransformObservation(Toy(reward=MARK), lambda seen: seen + 90, None)
    write(env)
    updates = spy(monkeypatch, script("dqn").Agent, "update")
    model = weights(train(normalize_observations=True))
    batch, mean, spread = updates[-1][1], model["normalizer/mean"], np.sqrt(model["normalizer/variance"])
    assert model["normalizer/count"] == 200 + 15
    raw = (batch.observations * spread + mean)[batch.rewards == MARK]
    assert len(raw) == 4 and np.allclose(raw, raw.round(), atol=1e-3) and (raw > 89).all()


def test_hindsight_relabels_them_with_their_own_info(monkeypatch):
    write(Reach(), lambda _: np.float32([1]), infos=True)
    updates = spy(monkeypatch, script("sac_her").Agent, "update")
    shown = kept(train("sac_her", env_id="ReachWithCost-v0"))
    assert shown["info/cost"].tolist() == [MARK] * 15 and shown["info/robot/name"][0] == "arm"
    rewards = np.array([call[1].rewards for call in updates])
    assert set(rewards[:, 4:].ravel()) == {-MARK, 1 - MARK} and rewards[:, :4].min() >= 0


def test_a_vectorized_simulator_takes_them():
    collect(gym.make("CartPole-v1"))
    assert record(train(env_id="CartPole-v1", vectorize="native"))["demonstrations"]["episodes"] == 1


def test_a_resume_and_an_extension_need_no_data_set(monkeypatch, capsys):
    write(Toy(reward=MARK))
    flags = {"num_envs": 1, "normalize_observations": True, "eval_episodes": 1}
    whole = weights(train(runs_dir="whole", **flags))
    with pytest.raises(SystemExit) as stop:
        train(toy={"fault": "SIGINT", "fault_at": 150}, **flags)
    assert stop.value.code == 128 + signal.SIGINT
    Path("cure").touch()
    shutil.rmtree("sets")
    monkeypatch.setitem(sys.modules, "minari", None)
    folder = resume("dqn", only_run())
    assert same_weights(weights(folder), whole)
    updates = spy(monkeypatch, script("dqn").Agent, "update")
    resume("dqn", folder, total_timesteps=320)
    assert [(call[1].rewards == MARK).sum() for call in updates] == [4, 4]

    (folder / "demonstrations.npz").unlink()
    script("dqn").main(script("dqn").Args(eval=str(folder)))
    assert "mean_return" in capsys.readouterr().out
    assert script("dqn").load_policy(folder, Toy())(np.zeros(2, np.float32)) in (0, 1)
    assert "needs the minari extra" in exits(2, capsys, train)


def test_a_stored_path_is_read_only_when_it_is_named_again(monkeypatch, capsys):
    write(Toy(reward=MARK))
    folder = train()
    copy, opened = folder / "demonstrations.npz", spy(monkeypatch, minari.MinariDataset, "__init__")
    np.savez(copy, **kept(folder) | {"rewards": np.zeros(15)})
    assert "not the demonstrations that the run began" in exits(2, capsys, resume, "dqn", folder, total_timesteps=400)
    np.savez(copy, rewards=np.array([print]))
    assert "allow_pickle" in exits(2, capsys, resume, "dqn", folder, total_timesteps=400)
    copy.unlink()
    assert f"--demonstrations {SET}" in exits(2, capsys, resume, "dqn", folder, total_timesteps=400)
    assert not opened
    resume("dqn", folder, total_timesteps=400, demonstrations=SET)
    copy.unlink()
    shutil.rmtree("sets")
    write(Toy(reward=2))
    assert "has changed since" in exits(2, capsys, resume, "dqn", folder, total_timesteps=600, demonstrations=SET)


def test_a_source_is_an_id_or_a_folder_and_is_never_downloaded(monkeypatch, capsys):
    monkeypatch.setattr(minari.storage.hosting, "download_dataset", lambda *_, **__: pytest.fail("it downloads"))
    write(Toy())
    for source in ("other-v0", "", "."):
        assert "there is no Minari data set" in refusal(capsys, demonstrations=source)
    sources = [SET, f"sets/{SET}", str(Path("sets", SET, "data").absolute())]
    assert len({record(train(demonstrations=source))["demonstrations"]["sha256"] for source in sources}) == 1


def test_nothing_that_a_data_set_names_is_imported(monkeypatch, capsys):
    Path("named_by_it.py").write_text("from toy_envs import Toy")
    monkeypatch.syspath_prepend(".")
    write(Toy())
    spec = gym.envs.registration.EnvSpec("Other-v0", "named_by_it:Toy").to_json()
    with_metadata(lambda metadata: metadata.update(env_spec=spec, eval_env_spec=spec))
    train(runs_dir="first")
    assert "recorded in Other-v0" in capsys.readouterr().err
    with_metadata(lambda metadata: metadata.pop("action_space"))
    assert "has no action_space" in refusal(capsys)
    assert "named_by_it" not in sys.modules
    minari.load_dataset(SET)  # which is why that is refused
    assert sys.modules.pop("named_by_it")


@pytest.mark.parametrize(
    ("theirs", "shown"), [({"action": "three"}, ["n=3", "n=2"]), ({"observation": "six"}, ["shape=(6,)", "shape=(2,)"])]
)
def test_other_spaces_are_refused_with_both_shown(theirs, shown, capsys):
    write(Toy(**theirs))
    _, data_set, environment = refusal(capsys).splitlines()
    assert "the data set" in data_set and shown[0] in data_set and shown[1] in environment


@pytest.mark.parametrize(
    ("toy", "name", "value", "expected"),
    [
        ({}, "rewards", np.nan, "episode 2's rewards have the non-finite float32 nan in row 1"),
        ({}, "rewards", 1e300, "episode 2's rewards have the non-finite float32 1e+300 in row 1"),
        ({}, "observations", np.float32([0, np.inf]), "episode 2's observations have the non-finite float32 inf"),
        ({"observation": "three"}, "observations", 3, "at row 1 of episode 2, step() returned the value 3"),
        ({}, "actions", 2, "episode 2 has an action with the value 2, which is outside Discrete(2)"),
        ({}, "actions", 0.5, "episode 2 has an action with the value 0.5"),
        ({"action": "box"}, "actions", np.float32([1.01]), "episode 2 has an action with the value 1.01"),
        ({"action": "box"}, "actions", np.float32([np.nan]), "episode 2's actions have the non-finite"),
        ({}, "terminations", True, "episode 2 ends before its last step"),
    ],
)
def test_faulty_data_is_refused_by_its_place(toy, name, value, expected, capsys):
    write(Toy(**toy), spoil=lambda rows: rows[name].__setitem__(1, value))
    assert expected in refusal(capsys, "td3_continuous" if toy.get("action") else "dqn", toy)


def test_a_damaged_data_set_is_refused(capsys):
    write(Toy(), spoil=lambda rows: rows["observations"].pop())
    assert "episode 2's observations have 5 rows, and need 6" in refusal(capsys)
    with_metadata(lambda metadata: metadata.update(total_episodes=0))
    assert "it has no steps" in refusal(capsys)
    Path("sets", SET, "data", "main_data.hdf5").write_text("cut")
    assert f"cannot use --demonstrations {SET} (OSError" in refusal(capsys)
    with_metadata(lambda metadata: metadata.update(total_steps=10**15))
    assert "use fewer episodes" in refusal(capsys)


@pytest.mark.parametrize(
    ("share", "expected"), [(1.5, "from 0 to 1"), (np.nan, "from 0 to 1"), (0.01, "than one step")]
)
def test_a_share_that_cannot_be_is_refused(share, expected, capsys):
    assert expected in refusal(capsys, demonstration_share=share)


def test_they_must_have_been_recorded_through_the_runs_wrappers(capsys):
    collect(gym.wrappers.RecordEpisodeStatistics(gym.wrappers.ClipReward(gym.make("CartPole-v1"), max_reward=0.5)))
    flags = {"env_id": "CartPole-v1"}
    assert re.search("recorded through ClipReward=.*0.5.*, and the run has no wrapper", refusal(capsys, **flags))
    assert re.search("0.5.*and the run has .*0.2", refusal(capsys, wrappers=(CLIPPING.replace("5", "2"),), **flags))
    assert "the run has TransformReward" in refusal(capsys, wrappers=("odd_envs:twice",), **flags)
    assert "another scale" in refusal(capsys, wrappers=("gymnasium.wrappers:NormalizeReward",), **flags)
    assert set(kept(train(wrappers=(CLIPPING,), **flags))["rewards"]) == {0.5}
    assert not capsys.readouterr().err


def test_what_cannot_be_checked_is_said(capsys):
    write(Toy(reward=2))
    assert set(kept(train(wrappers=("odd_envs:twice",)))["rewards"]) == {2}
    assert "must have been recorded through TransformReward" in capsys.readouterr().err
    shutil.rmtree("sets")
    collect(gym.make("CartPole-v1", sutton_barto_reward=True))
    train(env_id="CartPole-v1")
    assert "recorded in CartPole-v1 with another sutton_barto_reward" in capsys.readouterr().err


def test_a_scripts_own_wrappers_count_too(capsys):
    collect(gym.make("CartPole-v1"))
    made, flat = "gym.make(args.env_id, **json.loads(args.env_kwargs))", "FlattenObservation(make_one(args))"
    clipping = edited("dqn", made, f"gym.wrappers.ClipReward({made}, 0, 0.5)", to="clipping")
    assert "the run has ClipReward" in refusal(capsys, clipping, env_id="CartPole-v1")
    swapped = "FlattenObservation(gym.wrappers.TransformAction(make_one(args), lambda action: 1 - action, None))"
    assert "join_envs changes actions" in refusal(capsys, edited("dqn", flat, swapped, to="swap"), env_id="CartPole-v1")
    scaling = edited("dqn", "    return envs\n", "    return gym.wrappers.vector.ClipReward(envs, 0, 0.25)\n")
    assert set(kept(train(scaling, env_id="CartPole-v1"))["rewards"]) == {0.25}


@pytest.mark.parametrize("folder", ["/home/me/", "~/", "~me/", "../me/", "./../me/", "C:\\Users\\me\\", "file:///me/"])
def test_no_path_of_this_machine_is_shared(folder):
    def shared(source):
        return public_header({"config": {"env_kwargs": "{}", "demonstrations": source}})["config"]["demonstrations"]

    assert (shared(folder + SET), shared(f"D4RL/door/{SET}")) == (SET, f"D4RL/door/{SET}")


@pytest.mark.slow
def test_the_manuals_snippet_records_cars_that_arrive_and_its_commands_learn_from_them():
    page = (ROOT / "docs" / "demonstrations.md").read_text(encoding="utf-8")
    exec(re.search(r"(?s)```python\n(.*?)```", page)[1], {})
    lines = re.search(r"(?s)```sh\n(.*?)```", page)[1].replace("\\\n", " ").splitlines()
    assert len(lines) == 2
    for _, path, *words in map(shlex.split, lines):
        module = script(Path(path).stem)
        args = parse_command_line(module.Args, words)[0]
        folder = module.main(replace(args, num_envs=1, total_timesteps=30, learning_starts=20, eval_episodes=0))
        assert record(folder)["updates"] and kept(folder)["terminated"].sum() == 20


def test_episodes_that_are_one_reused_array_are_refused_and_the_manuals_recorder_copies(capsys):
    recorder = {}
    exec(
        re.search(r"# record.py.*?(?=for env_id)", (ROOT / "docs" / "demonstrations.md").read_text(), re.S)[0], recorder
    )
    for name, callback in [("reused-v0", minari.StepDataCallback), ("copied-v0", recorder["Copies"])]:
        env = minari.DataCollector(Toy(), step_data_callback=callback)
        play(env)
        env.create_dataset(name)
    assert "all observations are identical" in refusal(capsys, env_id="toy_envs:Toy-v0", demonstrations="reused-v0")
    assert record(train(env_id="toy_envs:Toy-v0", demonstrations="copied-v0"))["demonstrations"]["steps"] == 5


def test_observations_may_be_alike_where_the_environments_are():
    write(Toy(blind=True))
    assert record(train(toy={"blind": True}))["demonstrations"]["steps"] == 15


def test_infos_need_no_row_for_the_reset(monkeypatch):
    def without_the_reset(rows):
        rows["infos"] = {"cost": rows["infos"]["cost"][1:]}

    write(Reach(), lambda env: np.float32([1]), infos=True, spoil=without_the_reset)
    updates = spy(monkeypatch, script("sac_her").Agent, "update")
    train("sac_her", env_id="ReachWithCost-v0")
    assert set(np.concatenate([call[1].rewards for call in updates]).tolist()) >= {-MARK, 1 - MARK}


def test_a_set_whose_observations_differ_only_in_their_bounds_is_accepted():
    write(gym.make("CartPole-v1"))
    folder = train(env_id="CartPole-v1", env_kwargs="{}", vectorize="envpool")
    assert record(folder)["demonstrations"]["episodes"] == 3
