"""Each script's flags have CleanRL's names and defaults, or its paper's where CleanRL has no such script."""

import pytest
from harness import ALL, each, script

from cleanrl_scripts.runtime.flags.command_line import parse_command_line

COMMON = "--seed 1 --gamma 0.99 --no-track --wandb-project-name cleanRL --wandb-entity None --save-model"
COMMON += " --no-capture-video --cuda --runs-dir runs --eval-episodes 10 --checkpoint-seconds 1800"
ATARI = "--env-id Breakout-v5 --total-timesteps 10000000 --buffer-size 1000000 --batch-size 32 --learning-starts 80000"
ATARI += " --train-frequency 4 --tau 1 --exploration-fraction 0.1 --screen-size 84 84 --frame-stack 4 --grayscale"
PQN = "--learning-rate 2.5e-4 --num-steps 128 --num-minibatches 4 --update-epochs 4 --anneal-lr --max-grad-norm 10"
PQN += " --q-lambda 0.65 --start-e 1"
DEFAULTS = {
    "dqn": "--env-id CartPole-v1 --total-timesteps 500000 --learning-rate 2.5e-4 --buffer-size 10000 --batch-size 128"
    " --learning-starts 10000 --train-frequency 10 --target-network-frequency 500 --tau 1 --start-e 1 --end-e 0.05"
    " --exploration-fraction 0.5 --hidden-sizes 120 84 --loss mse --max-grad-norm None",
    "dqn_atari": f"{ATARI} --learning-rate 1e-4 --target-network-frequency 1000 --start-e 1 --end-e 0.01 --loss mse",
    "rainbow": "--env-id CartPole-v1 --n-step 3 --start-e 1 --end-e 0.01",
    "rainbow_atari": f"{ATARI} --learning-rate 6.25e-5 --target-network-frequency 8000 --start-e 0 --end-e 0 --n-step 3"
    " --n-atoms 51 --prioritized-replay-alpha 0.5 --prioritized-replay-beta 0.4"
    " --prioritized-replay-eps 1e-6 --torch-deterministic",
    "sac_continuous": "--env-id Hopper-v5 --total-timesteps 1000000 --policy-lr 3e-4 --q-lr 1e-3 --buffer-size 1000000"
    " --batch-size 256 --learning-starts 5000 --train-frequency 1 --target-network-frequency 1 --tau 0.005"
    " --hidden-sizes 256 256 --policy-frequency 2 --alpha 0.2 --autotune",
    "sac_her": "--relabel-share 0.8 --info-size 16 --check-rewards",
    "sac_pixels": "--screen-size 84 84 --frame-stack 3 --channels 32 32 32 32 --image-features 50 --batch-size 256",
    "xqc_continuous": "--policy-lr 3e-4 --q-lr 3e-4 --batch-size 256 --learning-starts 5000 --gradient-steps 2"
    " --policy-frequency 3 --tau 0.005 --alpha 0.01 --n-atoms 101 --v-max 5 --hidden-sizes 512 512 512 512"
    " --actor-sizes 256 256 256 256 --gamma None",
    "pqn_recurrent": "--num-envs 128 --memory-size 32 --num-steps 32 --q-lambda 0.95 --learning-rate 1e-2 --end-e 0.2",
    "td3_continuous": "--env-id Hopper-v5 --total-timesteps 1000000 --learning-rate 3e-4 --buffer-size 1000000"
    " --batch-size 256 --learning-starts 25000 --tau 0.005 --policy-frequency 2 --exploration-noise 0.1"
    " --policy-noise 0.2 --noise-clip 0.5",
    "pqn": f"{PQN} --env-id CartPole-v1 --total-timesteps 500000 --num-envs 4 --end-e 0.05 --exploration-fraction 0.5",
    "pqn_atari": f"{PQN} --env-id Breakout-v5 --total-timesteps 10000000 --num-envs 8 --end-e 0.01"
    " --exploration-fraction 0.1",
}


@each(ALL)
@pytest.mark.parametrize("separator", ["-", "_"])
def test_flags_have_cleanrls_names_and_defaults(name, separator):
    replay = "" if "pqn" in name else "--num-envs 1 --gradient-steps 1"
    words = f"{COMMON} {replay} {DEFAULTS[name.removesuffix('_jax')]} --exp-name {name}".split()
    words = ["--" + word[2:].replace("-", separator) if word.startswith("--") else word for word in words]
    assert parse_command_line(script(name).Args, words)[0] == script(name).Args()


@each(ALL)
def test_args_takes_only_keywords(name):
    with pytest.raises(TypeError, match="positional"):
        script(name).Args("CartPole-v1")
