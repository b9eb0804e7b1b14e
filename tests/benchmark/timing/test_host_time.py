"""What benchmark.emulator counts for a vector step."""

import pytest
from harness import each, script

from benchmark.timing.buffer_memory import SCRIPTS
from benchmark.timing.emulator_speed import make_args
from benchmark.timing.host_time import host_cost

FRAME = 84 * 84


@pytest.mark.slow
@each(SCRIPTS)
def test_with_the_frames_on_the_device_only_the_new_ones_cross(name, cwd):
    args = make_args(script(name), num_envs=2, runs_dir="runs", learning_starts=20, total_timesteps=40)
    args.train_frequency, args.buffer_size = 1, 1000
    on_host, on_device = (host_cost(script(name), args, place) for place in ("plain", "device"))
    assert on_host.bytes_to_act == on_device.bytes_to_act == 2 * 4 * FRAME
    assert on_host.bytes_to_learn // FRAME == 2 * 32 * 8
    assert on_device.bytes_to_learn // FRAME == 2
