"""--compress-frames changes the memory and nothing else."""

import numpy as np
import pytest
from harness import each, exits, finish, launch, resume, same_weights, train, weights

from cleanrl_scripts.runtime.frame_storage import compressed_frames

pytestmark = pytest.mark.usefixtures("cwd")


@pytest.mark.parametrize("seed", range(4))
def test_packed_frames_index_like_an_array_and_let_go_of_old_pages(seed, monkeypatch):
    monkeypatch.setattr(compressed_frames, "PAGE_BYTES", 1)
    rng, shape = np.random.default_rng(seed), [(6, 7), (5, 4, 3), (1, 1), (16, 16)][seed]
    plain, frames = np.zeros((20, 3, *shape), np.uint8), compressed_frames.PackedFrames((20, 3), shape)
    for step in range(400):
        envs = rng.permutation(3)[: rng.integers(4)]
        new = rng.integers(256, size=(len(envs), *shape)) * (rng.random() < 0.5)  # noise does not compress
        for index in [(np.full(len(envs), step % 20), envs), *[step % 20] * (step % 7 == 0)]:
            plain[index] = frames[index] = new if isinstance(index, tuple) else step % 256
        for index in [(rng.integers(20, size=(5, 4)), rng.integers(3, size=(5, 1))), (3, 1), slice(2, 4)]:
            assert np.array_equal(frames[index], plain[index]) and frames[index].flags.writeable
        assert sum(frames.tenants.values()) == np.count_nonzero(frames.lengths)
    assert frames.lengths.max() <= plain[0, 0].nbytes
    assert len(frames.pages) * frames.page_bytes <= 3 * plain.nbytes


@each(["dqn_atari", "rainbow_atari"])  # dqn_atari_jax.py has dqn_atari.py's buffer, word for word
@pytest.mark.slow
def test_a_run_and_its_resume_end_with_the_same_weights(name, monkeypatch):
    monkeypatch.setattr(compressed_frames, "PAGE_BYTES", 1)
    flags = {"env_id": "Pong-v5", "num_envs": 2, "buffer_size": 150, "keep_checkpoint": True, "eval_episodes": 0}
    flags |= {"gpu_buffer": False, "screen_size": (12, 12)}
    plain, packed = (
        resume(name, train(name, compress_frames=compress, **flags), total_timesteps=260) for compress in (False, True)
    )
    assert same_weights(weights(plain), weights(packed), name)
    assert (packed / "checkpoint.npz").stat().st_size < (plain / "checkpoint.npz").stat().st_size


def test_a_refusal_suggests_the_flag_and_the_flag_is_held_to_the_limit_too(monkeypatch, capsys):
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "100")
    plain = {"compress_frames": False, "gpu_buffer": False}
    assert "or pass --compress-frames" in exits(2, capsys, train, "dqn_atari", buffer_size=10**5, **plain)
    train("dqn_atari", buffer_size=10**5, compress_frames=True)
    assert exits(2, capsys, train, "dqn_atari", buffer_size=3 * 10**6, compress_frames=True).endswith("--buffer-size\n")


def test_frames_that_turn_out_not_to_compress_give_one_warning(monkeypatch, capsys):
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "100")
    monkeypatch.setattr(compressed_frames, "PAGE_BYTES", 1)
    frames = compressed_frames.PackedFrames((10**6,), (20, 50))
    frames[:600] = np.random.default_rng(0).integers(256, size=(600, 20, 50))
    assert capsys.readouterr().err.count("the full buffer will take about 1.1 GB") == 1


def test_a_frame_that_hardly_shrinks_is_kept_as_it_is():
    frame = np.random.default_rng(0).integers(256, size=(84, 84), dtype=np.uint8)
    frame[:4] = 0
    assert compressed_frames.packed(frame) == frame.tobytes()
    frame[:40] = 0
    assert len(compressed_frames.packed(frame)) < 0.6 * frame.size


@pytest.mark.slow
def test_a_flat_script_needs_no_lz4():
    out, _ = finish(launch("dqn", "--total-timesteps", 10, "--eval-episodes", 0, hide=["lz4"]))
    assert "Running alone" not in out
