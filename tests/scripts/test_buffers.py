"""Every replay buffer against a naive twin that stores whole transitions, and against Stable-Baselines3's."""

from collections import Counter

import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete
from harness import (
    CONTINUOUS,
    FLAT,
    PIXEL,
    RAINBOW,
    REPLAYING,
    REPLAYING_ATARI,
    SAC,
    each,
    script,
    spy,
    tiny_args,
    train,
)
from stable_baselines3.common.buffers import ReplayBuffer as OracleBuffer

from cleanrl_scripts.runtime.frame_storage.choose_storage import frame_options

# sac_her.py and sac_pixels.py have buffers of other kinds, which their own tests hold to naive twins.
BUFFERS = [name for name in REPLAYING if name not in ("sac_her", "sac_pixels")]
N_STEP = RAINBOW + SAC


def on_host(array):
    return np.asarray(array.cpu() if hasattr(array, "cpu") else array)


class World:
    """Feeds a script's buffer random episodes of unique frames, and keeps every whole transition in plain lists."""

    def __init__(self, name, rng, num_envs, rows, stack=1, frame=(3,), place=None, late=False, **flags):
        self.late = late  # next-step autoreset: an episode's last step shows its end, and the next step is idle
        self.name, self.module, self.rng, self.num_envs, self.rows = name, script(name), rng, num_envs, rows
        self.pixel, self.stack, self.frame = name in PIXEL, stack, frame
        flags |= {"frame_stack": stack} if self.pixel else {}
        self.args = tiny_args(name, num_envs=num_envs, buffer_size=rows * num_envs, **flags)
        self.n_step = getattr(self.args, "n_step", 1)
        space = Box(0, 255, (stack, *frame), np.uint8) if self.pixel else Box(0, 255, frame)
        actions = Box(-1, 1, ()) if name in CONTINUOUS else Discrete(2)
        options = frame_options(place, self.module.runtime.framework, frame) if place else {}
        self.buffer = self.module.ReplayBuffer(self.args, space, actions, **options)
        self.history = [[] for _ in range(num_envs)]
        self.slots_used, self.count = np.zeros(num_envs, int), 0
        self.restart()

    def draw(self, previous=None):
        frame = self.rng.integers(1, 256, self.frame, np.uint8)
        if not self.pixel:
            return frame.astype(np.float32)
        older = np.zeros((self.stack - 1, *self.frame), np.uint8) if previous is None else previous[1:]
        return np.concatenate([older, frame[None]])

    def restart(self):
        """What `train` does at its start, and so after a resume."""
        for transitions in filter(None, self.history):
            transitions[-1]["ended"] = True
        self.observations = np.stack([self.draw() for _ in range(self.num_envs)])
        self.idle = np.zeros(self.num_envs, bool)
        if self.name in N_STEP:
            self.buffer.truncate_episodes()
        if self.pixel:
            self.buffer.begin_episodes(np.arange(self.num_envs), self.observations)
            self.slots_used += 1

    def step(self, rewards, terminated, ended):
        """Actions are serial numbers, so that a sample names the transition that it claims to be."""
        actions, self.count = self.count + np.arange(self.num_envs), self.count + self.num_envs
        following = np.stack([self.draw(observation) for observation in self.observations])
        idle = self.idle
        rewards, terminated, ended = rewards * ~idle, terminated & ~idle, ended & ~idle
        began = idle if self.late else ended
        shown = np.stack([self.draw() if began[env] else following[env] for env in range(self.num_envs)])
        following[idle] = shown[idle]
        for env, transitions in enumerate(self.history):
            values = {"observation": self.observations[env], "reward": rewards[env], "next": following[env]}
            slot = self.slots_used[env] - self.pixel
            transitions.append(values | {"terminated": terminated[env], "ended": ended[env], "slot": slot})
            transitions[-1]["idle"] = idle[env]
        actions = actions[:, None] if self.name in CONTINUOUS else actions
        if self.pixel:
            self.buffer.add(self.module.Step(actions, shown, following, None, rewards, terminated, ended), idle)
        elif self.name in N_STEP:
            self.buffer.add(self.observations, actions, rewards, following, terminated, ended, idle)
        else:
            self.buffer.add(self.module.Batch(self.observations, actions, rewards, following, terminated), idle)
        self.slots_used += 1 + ended * self.pixel  # in a ring of frames, an idle step takes one for its first frame
        self.observations, self.idle = shown, ended & self.late

    def expected(self):
        """{action: (observation, return, next observation, discount)} for all that the buffer should still offer."""
        table = {}
        for env, transitions in enumerate(self.history):
            for index, first in enumerate(transitions):
                if first["slot"] - (self.stack - 1) + self.rows < self.slots_used[env]:  # overwritten
                    continue
                if first["idle"]:
                    continue
                window = transitions[index : index + self.n_step]
                is_open = len(window) < self.n_step and not any(transition["ended"] for transition in window)
                if is_open and self.name in RAINBOW:  # SAC bootstraps from the newest observation instead
                    continue
                total, discount = 0.0, 1.0
                for last in window:
                    total += discount * last["reward"]
                    discount *= 0 if last["terminated"] else self.args.gamma
                    if last["terminated"] or last["ended"]:
                        break
                table[index * self.num_envs + env] = (first["observation"], total, last["next"], discount)
        return table

    def sample(self, size):
        """A list of (action, (observation, return, next observation, discount))."""
        batch = (
            self.buffer.sample(size, 0.4, self.rng)[1] if self.name in RAINBOW else self.buffer.sample(size, self.rng)
        )
        if self.name in N_STEP:
            columns = batch.observations, batch.returns, batch.next_observations, batch.discounts
        else:
            columns = batch.observations, batch.rewards, batch.next_observations, self.args.gamma * ~batch.terminated
        columns = map(on_host, columns)
        return list(zip(batch.actions.ravel().astype(int).tolist(), zip(*columns, strict=True), strict=True))


@each(BUFFERS)
@pytest.mark.parametrize("seed", range(6))
def test_samples_equal_those_of_a_naive_buffer(name, seed):
    compare_with_a_naive_buffer(name, seed)


@each(REPLAYING_ATARI)
@pytest.mark.parametrize("place", ["compressed", "device"])
@pytest.mark.parametrize("seed", [0, 3])
def test_they_do_wherever_the_frames_are_kept(name, place, seed):
    compare_with_a_naive_buffer(name, seed, place)


@each(BUFFERS)
@pytest.mark.parametrize("seed", [3, 4, 5])
def test_they_do_where_the_simulator_spends_steps_on_resets(name, seed):
    compare_with_a_naive_buffer(name, seed, late=True)


def compare_with_a_naive_buffer(name, seed, place=None, late=False):
    rng = np.random.default_rng(seed)
    num_envs, n_step, stack = [1, 3, 5][seed % 3], [3, 1, 5, 2, 3, 4][seed], [4, 1, 3, 4, 2, 4][seed]
    flags = {"gamma": 0.5} | ({"n_step": n_step} if name in N_STEP else {})
    flags |= {"stack": stack, "frame": (2, 3, 3) if seed % 2 else (2, 3)} if name in PIXEL else {}
    smallest = (stack + 2 * n_step + 1 if name in RAINBOW else stack + 2) if name in PIXEL else n_step
    world = World(name, rng, num_envs, rows=smallest if seed < 3 else 23, place=place, late=late, **flags)
    for step in range(150):
        if rng.random() < 0.05:
            world.restart()
        ended = rng.random(num_envs) < [0.05, 0.3, 0.8][step // 10 % 3]
        terminated = rng.random(num_envs) < np.where(ended, 0.5, 0.1 * (name in PIXEL))  # or a life is lost
        world.step(rng.integers(-3, 4, num_envs).astype(float), terminated, ended)
        if step + 1 < world.n_step:
            continue
        expected, samples = world.expected(), world.sample(2000 if step % 50 == 49 else 20)
        for action, (observation, total, following, discount) in dict(samples).items():
            assert observation.tobytes() == expected[action][0].tobytes()
            assert following.tobytes() == expected[action][2].tobytes()
            assert (total, discount) == (expected[action][1], expected[action][3])
        if len(samples) == 2000:  # all of them can be drawn, about equally often
            counts = Counter(action for action, _ in samples)
            assert counts.keys() == expected.keys()
            assert max(counts.values()) < 2.2 * 2000 / len(expected)


@each(N_STEP)
@pytest.mark.parametrize(
    ("terminates", "discounts"), [(False, [1 / 8, 1 / 8, 1 / 8, 1 / 4, 1 / 2]), (True, [1 / 8, 1 / 8, 0, 0, 0])]
)
def test_three_step_returns_reach_the_end_of_the_episode(name, terminates, discounts):
    world = World(name, np.random.default_rng(0), num_envs=1, rows=20, gamma=0.5, n_step=3)
    for reward in range(1, 6):
        world.step(np.array([reward]), np.array([terminates and reward == 5]), np.array([reward == 5]))
    samples = dict(world.sample(50))
    assert [samples[index][1] for index in range(5)] == [2.75, 4.5, 6.25, 6.5, 5]
    assert [samples[index][3] for index in range(5)] == discounts


@each(RAINBOW)
@pytest.mark.parametrize(
    ("alpha", "shares", "weights"), [(0.5, [0.1, 0.2, 0.3, 0.4], [1, 0.758, 0.644, 0.574]), (0, [0.25] * 4, [1] * 4)]
)
def test_priorities_set_frequencies_and_weights(name, alpha, shares, weights):
    rng, no = np.random.default_rng(0), np.array([False])
    world = World(name, rng, num_envs=1, rows=20, n_step=1, prioritized_replay_alpha=alpha)
    for _ in range(4):
        world.step(np.zeros(1), no, no)
    slots, _ = world.buffer.sample(4, 0.4, rng)
    world.buffer.update_priorities(slots, np.array([1, 4, 9, 16]))
    _, batch = world.buffer.sample(10_000, 0.4, rng)
    assert np.bincount(batch.actions) / 10_000 == pytest.approx(shares, abs=0.001)
    assert [batch.weights[batch.actions == index][0] for index in range(4)] == pytest.approx(weights, abs=0.001)
    world.step(np.zeros(1), no, no)
    counts = np.bincount(world.buffer.sample(10_000, 0.4, rng)[1].actions)
    assert counts[4] == pytest.approx(counts[3], abs=2)  # the newcomer has the highest priority so far


@each(RAINBOW)
def test_the_sum_tree_stays_exact_and_never_finds_an_empty_slot(name):
    rng, no = np.random.default_rng(0), np.zeros(8, bool)
    world = World(name, rng, num_envs=8, rows=125, n_step=3)
    for _ in range(3):
        world.step(np.zeros(8), no, no)
    assert dict(world.sample(100)).keys() == set(range(8))  # at step 24 only the first row has its three rewards
    for _ in range(60):
        world.step(np.zeros(8), no, no)
    for _ in range(1000):
        slots, batch = world.buffer.sample(100, 0.4, rng)
        assert batch.actions.max() < 61 * 8
        world.buffer.update_priorities(slots, 10.0 ** rng.uniform(-12, 12, 100))
    tree = world.buffer.tree.nodes
    leaves = tree[len(tree) // 2 :]
    assert tree[1] == pytest.approx(leaves.sum(), rel=1e-14)
    assert leaves[world.buffer.tree.find(np.array([0, 1, 1.001]))].all()


@pytest.mark.parametrize("rows", [12, 200])
def test_the_frame_rings_recent_returns_skip_last_frames_and_run_on_past_truncations(rows):
    rng = np.random.default_rng(0)
    world = World("rainbow_atari", rng, num_envs=3, rows=rows, gamma=0.5, n_step=1)
    for step in range(40):
        if step == 20:
            world.restart()
        ended = rng.random(3) < 0.4
        world.step(rng.integers(1, 9, 3).astype(float), ended & (rng.random(3) < 0.5), ended)
        expected = []
        for transitions, slots_used in zip(world.history, world.slots_used, strict=True):
            total = 0.0
            for transition in reversed(transitions):
                total = transition["reward"] + 0.5 * total * (not transition["terminated"])
                expected += [total] * int(transition["slot"] + rows >= slots_used)
        assert sorted(script("rainbow_atari").recent_returns(world.buffer, step + 2)) == sorted(expected)


@each([name for name in FLAT if name in BUFFERS and name not in RAINBOW])
def test_the_flat_buffer_agrees_with_stable_baselines3(name):
    rng = np.random.default_rng(0)
    world = World(name, rng, num_envs=3, rows=7, gamma=1.0)
    oracle = OracleBuffer(21, Box(0, 255, (3,)), Discrete(1000), device="cpu", n_envs=3)
    for step in range(30):
        ended = rng.random(3) < 0.4
        terminated = ended & (rng.random(3) < 0.5)
        world.step(rng.integers(5, size=3).astype(float), terminated, ended)
        new = {key: np.stack([transitions[-1][key] for transitions in world.history]) for key in world.history[0][0]}
        infos = [{"TimeLimit.truncated": flag} for flag in ended & ~terminated]
        oracle.add(new["observation"], new["next"], 3 * step + np.arange(3), new["reward"], ended, infos)
    np.random.seed(0)
    theirs, ours = oracle.sample(1000), dict(world.sample(1000))
    assert ours.keys() == set(theirs.actions.ravel().tolist())
    for row, action in enumerate(theirs.actions.ravel().tolist()):
        expected = theirs.observations[row], theirs.rewards[row], theirs.next_observations[row], 1 - theirs.dones[row]
        assert all(np.all(mine == other.numpy()) for mine, other in zip(ours[action], expected, strict=True))


@each(BUFFERS)
@pytest.mark.slow
def test_the_true_final_observation_is_stored_when_the_env_reuses_its_array(name, monkeypatch, cwd):
    calls = spy(monkeypatch, script(name), "train")
    flags = {"n_step": 1} if name in RAINBOW else {}
    train(name, {"truncate": True}, **flags | ({"gpu_buffer": False} if name in PIXEL else {}))
    buffer, rng = calls[0][3], np.random.default_rng(0)
    batch = buffer.sample(500, 1.0, rng)[1] if name in RAINBOW else buffer.sample(500, rng)
    before, after = (part.reshape(500, -1)[:, -1].tolist() for part in (batch.observations, batch.next_observations))
    assert set(zip(before, after, strict=True)) == {(0, 1), (1, 2), (2, 3), (3, 4), (4, 5)}


@each(REPLAYING_ATARI)
@pytest.mark.parametrize("num_envs", [1, 8, 64, 1000])
def test_a_million_atari_frames_are_stored_once(name, num_envs):
    module = script(name)
    buffer = module.ReplayBuffer(module.Args(num_envs=num_envs), Box(0, 255, (4, 84, 84), np.uint8), Discrete(4))
    assert buffer.frames.nbytes == 10**6 * 84 * 84
    assert sum(array.nbytes for array in vars(buffer).values() if isinstance(array, np.ndarray)) < 7.1e9
