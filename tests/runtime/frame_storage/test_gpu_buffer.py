"""--gpu-buffer changes where the frames are and nothing else. Without a GPU, the CPU serves as the device."""

import shutil
import tarfile
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from harness import REPLAYING_ATARI, ROOT, each, record, resume, same_weights, scalars, script, spy, train, weights

from cleanrl_scripts.runtime.frame_storage import copy_frames, gpu_frames
from cleanrl_scripts.runtime.frame_storage.compressed_frames import PackedFrames
from cleanrl_scripts.runtime.frame_storage.gpu_frames import DeviceFrames
from cleanrl_scripts.runtime.frameworks.jax_gpu_frames import write_and_read

pytestmark = pytest.mark.usefixtures("cwd")
BOTH_FRAMEWORKS = ["dqn_atari", "dqn_atari_jax"]
FLAGS_FOR = {
    np.ndarray: {"compress_frames": False, "gpu_buffer": False},
    PackedFrames: {"compress_frames": True, "gpu_buffer": False},
    DeviceFrames: {"compress_frames": False, "gpu_buffer": True},
}
SMALL = {"env_id": "Speckles-v0", "screen_size": (8, 8), "num_envs": 2, "buffer_size": 150, "eval_episodes": 0}


class Speckles(gym.Env):
    """No two frames are alike, and each is half black, so that it shrinks."""

    observation_space = gym.spaces.Box(0, 255, (8, 8), np.uint8)
    action_space = gym.spaces.Discrete(2)

    def draw(self):
        frame = self.np_random.integers(256, size=(8, 8), dtype=np.uint8)
        frame[:4] = 0
        return frame

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.draw(), {}

    def step(self, action):
        terminated, truncated = self.np_random.random(2) < 0.1
        return self.draw(), float(action), bool(terminated), bool(truncated), {}


gym.register("Speckles-v0", Speckles)


def support_for(name):
    """A fixed one, since each move of Rainbow's support takes hundreds of updates."""
    return {"v_min": 0.0, "v_max": 100.0} if "rainbow" in name else {}


def make_frames(name, slots, frame_shape):
    return DeviceFrames(slots, frame_shape, script(name).runtime.framework.make_frame_store)


def contents(frames):
    return frames.to_host(frames[:]) if isinstance(frames, DeviceFrames) else frames[:].copy()


@each(BOTH_FRAMEWORKS)
@pytest.mark.parametrize("shape", [(6, 7), (5, 4, 3)])
def test_device_frames_hold_what_an_array_would(name, shape, monkeypatch):
    monkeypatch.setattr(gpu_frames, "PIECE_BYTES", 500)
    rng = np.random.default_rng(0)
    plain, frames = np.zeros((4, 3, *shape), np.uint8), make_frames(name, (4, 3), shape)
    for _ in range(200):
        envs = rng.permutation(3)[: rng.integers(4)]
        index = rng.integers(4, size=len(envs)), envs  # often a slot whose last frame is still waiting
        new = rng.integers(256, size=(len(envs), *shape), dtype=np.uint8)
        plain[index] = frames[index] = new
        new[:] = 0  # as an environment that reuses its array would
        assert len(frames.waiting) < frames.piece
        if rng.random() < 0.2:
            index, black = (rng.integers(4, size=(5, 2)), rng.integers(3, size=(5, 1))), rng.random((5, 2)) < 0.3
            numbers, expected = frames[index], plain[index]
            numbers[black] = expected[black] = 0
            assert np.array_equal(frames.store.to_numpy(frames.load(numbers)[0]), expected)
    assert np.array_equal(contents(frames), plain)


def test_jax_compiles_few_shapes_and_writes_in_place():
    frames, before = make_frames("dqn_atari_jax", (9, 64), (2, 9)), write_and_read._cache_size()
    for count in range(64, 129):  # after a vector step, each episode that ended adds a frame
        frames[np.divmod(np.arange(count), 64)] = count
        old = frames.store.frames
        frames.load(frames[0])
        assert old.is_deleted()
    assert write_and_read._cache_size() - before == 2


@each(REPLAYING_ATARI)
@pytest.mark.slow
def test_a_run_has_the_same_losses_and_each_frame_crosses_once(name, monkeypatch):
    flags = SMALL | support_for(name)
    plain = train(name, **flags, **FLAGS_FOR[np.ndarray])
    store = type(script(name).runtime.framework.make_frame_store((1, 1, 1)))
    calls, exchanges = spy(monkeypatch, script(name), "train"), spy(monkeypatch, store, "exchange")
    monkeypatch.setattr(gpu_frames, "PIECE_BYTES", 16 * 8 * 8)
    device = train(name, **flags, **FLAGS_FOR[DeviceFrames])
    assert same_weights(weights(plain), weights(device), name)
    assert same_weights(*({"loss": np.array(scalars(run)["losses/td_loss"])} for run in (plain, device)), name)
    assert sum(len(frames) for _, _, frames, _ in exchanges) == calls[0][3].written.sum()


def frames_at_a_resume(name, folder, monkeypatch, trains=True, **flags):
    """The kind of the frames, and their contents, when a copy of this run resumes. Also the copy."""
    module, seen = script(name), []
    copy = shutil.copytree(folder, folder.with_name(f"copy-{len(list(folder.parent.iterdir()))}"))

    def look(args, envs, agent, buffer, run, real=module.train):
        seen.append((type(buffer.frames), contents(buffer.frames)))
        if trains:
            real(args, envs, agent, buffer, run)

    with monkeypatch.context() as patch:
        patch.setattr(module, "train", look)
        resume(name, copy, total_timesteps=record(folder)["global_step"] + 12, **flags)
    return *seen[0], copy


@pytest.mark.parametrize(
    ("name", "stored_kind", "buffer_size"),
    [
        ("dqn_atari", np.ndarray, 90),  # the ring has wrapped
        ("dqn_atari", PackedFrames, 900),  # most of it is empty
        ("dqn_atari_jax", DeviceFrames, 900),
        ("rainbow_atari", DeviceFrames, 26),  # fewer rows than a checkpoint has blocks
    ],
)
@pytest.mark.slow
def test_a_checkpoint_moves_between_all_kinds_of_frames(name, stored_kind, buffer_size, monkeypatch):
    monkeypatch.setattr(copy_frames, "PIECE_BYTES", 3 * 2 * 8 * 8)
    flags = SMALL | support_for(name)
    flags |= {"buffer_size": buffer_size, "total_timesteps": 120, "keep_checkpoint": True}
    with monkeypatch.context() as patch:
        calls = spy(patch, script(name), "train")
        folder = train(name, **flags, **FLAGS_FOR[stored_kind])
    stored, results = contents(calls[0][3].frames), []
    assert len(np.unique(stored.reshape(-1, 8 * 8), axis=0)) > 10
    for kind, place_flags in FLAGS_FOR.items():
        found_kind, found, copy = frames_at_a_resume(name, folder, monkeypatch, **place_flags)
        assert found_kind is kind and np.array_equal(found, stored)
        results.append(weights(copy))
    assert all(same_weights(results[0], result, name) for result in results[1:])


@pytest.mark.parametrize(
    ("archive", "sample", "stored_kind"),
    [
        ("format-1", "dqn_atari_jax", np.ndarray),  # it has no layout
        ("format-1-options", "dqn_atari-grid", np.ndarray),
        ("format-1-options", "rainbow_atari-compressed", PackedFrames),
    ],
)
@pytest.mark.slow
def test_a_released_checkpoint_moves_too(archive, sample, stored_kind, cwd, monkeypatch):
    with tarfile.open(ROOT / "tests" / "samples" / f"{archive}.tar.xz") as samples:
        samples.extractall(members=[file for file in samples if file.name.split("/")[0] == sample], filter="data")
    name, config = sample.split("-")[0], record(cwd / sample)["config"]
    flags = {"env_id": config["env_id"], "wrappers": tuple(config.get("wrappers", ()))}
    found = {
        kind: frames_at_a_resume(name, cwd / sample, monkeypatch, trains=False, **flags, **place_flags)[:2]
        for kind, place_flags in FLAGS_FOR.items()
    }
    assert found[stored_kind][1].any()
    for kind, (found_kind, frames) in found.items():
        assert found_kind is kind and np.array_equal(frames, found[stored_kind][1])


def test_a_checkpoint_reads_each_filled_frame_back_once(monkeypatch):
    reads = spy(monkeypatch, script("dqn_atari").runtime.framework.make_frame_store((1, 1)).__class__, "to_numpy")
    train("dqn_atari", **SMALL | {"buffer_size": 5000}, total_timesteps=40, keep_checkpoint=True, gpu_buffer=True)
    with np.load(next(Path("runs").glob("*/checkpoint.npz"))) as saved:
        frames = np.concatenate([saved[f"buffer/frames/{block}"] for block in range(16)])
    assert 40 < sum(len(call[-1]) for call in reads) == np.count_nonzero(frames.any((2, 3))) < 60 and len(frames) < 30
