"""SAC's maths, by hand, torch against JAX and against Stable-Baselines3, and its action bounds."""

import math

import gymnasium as gym
import jax
import numpy as np
import pytest
import stable_baselines3 as sb3
import torch
from gymnasium.spaces import Box, Discrete
from harness import SAC, TD3, each, edited, policy_env, record, resume, scalars, script, spy, tiny_args, train
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.type_aliases import ReplayBufferSamples
from toy_envs import make_space

from cleanrl_scripts.runtime.storage.save_state import Snapshot


def random_batch(features, action_size, size=16, name="sac_continuous"):
    """SAC's has a gamma of 0.9."""
    rng = np.random.default_rng(0)
    observations, following = rng.normal(size=(2, size, features)).astype(np.float32)
    actions, noise = rng.uniform(-1, 1, (size, action_size)), rng.normal(size=(size, action_size))
    rewards, terminated = rng.normal(size=size).astype(np.float32), rng.random(size) < 0.3
    last = terminated if name in TD3 else np.float32(0.9) * ~terminated
    batch = script("sac_continuous" if name in SAC else name).Batch(
        observations, actions.astype(np.float32), rewards, following, last
    )
    return batch, noise.astype(np.float32)


def to_flax(mlp):
    """The actor's layers, or the twin critics', in flax's names and layout."""
    twins, layers = mlp[0].weight.ndim == 3, {}
    for index, layer in enumerate(layer for layer in mlp if hasattr(layer, "bias")):
        weight, bias = (jax.numpy.array(tensor.numpy(force=True)) for tensor in (layer.weight, layer.bias))
        layers[f"Dense_{index}"] = (
            {"kernel": weight, "bias": bias[:, 0]} if twins else {"kernel": weight.T, "bias": bias}
        )
    return {"params": {"VmapMLP_0" if twins else "MLP_0": layers}}


@each(SAC)
@pytest.mark.parametrize(("actor_steps", "sync"), [(0, True), (3, False)])
def test_an_update_moves_the_actor_and_the_targets_only_when_asked(name, actor_steps, sync):
    agent = script(name).Agent(tiny_args(name), Box(-9, 9, (5,)), Box(-1, 1, (3,)))
    algorithm = script(name).runtime.algorithm()
    before = {key: array.copy() for key, array in Snapshot(algorithm, {"agent": agent}).arrays.items()}
    metrics = agent.update(random_batch(5, 3)[0], actor_steps, sync)
    assert float(metrics["qf1_values"]) != pytest.approx(float(metrics["qf2_values"]))  # the twins start apart
    after = Snapshot(algorithm, {"agent": agent}).arrays
    moved = {key.split("/")[1] for key in before if not np.array_equal(before[key], after[key])}
    assert moved & {"policy", "critics", "targets"} == {"critics", "targets" if sync else "policy"}
    assert after.get("agent/actor_optimizer/0/" + ("count" if "jax" in name else "step"), 0) == actor_steps


@pytest.mark.parametrize(
    ("name", "flags", "asked", "count"),
    [
        ("sac_continuous", {}, (1, True), 3),
        ("sac_continuous", {"autotune": False}, (1, True), 2),
        ("td3_continuous", {}, (True,), 2),
    ],
)
def test_torch_losses_draw_no_noise_and_take_no_number_that_changes(name, flags, asked, count):
    constants = {}

    def compile_loss(loss):
        def checked(*args):
            others = [arg for arg in args if not isinstance(arg, torch.Tensor | script(name).Batch)]
            assert constants.setdefault(loss, others) == others
            random_state = torch.get_rng_state()
            result = loss(*args)
            assert torch.equal(random_state, torch.get_rng_state())
            return result

        return checked

    args = tiny_args(name, cuda=False, **flags)
    agent = script(name).Agent(args, Box(-9, 9, (5,)), Box(-1, 1, (3,)), compile_loss=compile_loss)
    for _ in range(2):
        metrics = agent.update(random_batch(5, 3, name=name)[0], *asked)
        assert all(isinstance(value, torch.Tensor) and not value.requires_grad for value in metrics.values())
    assert len(constants) == count


@pytest.mark.parametrize(("name", "asked"), [("sac_continuous", (1, False)), ("td3_continuous", (False,))])
def test_a_batch_norms_statistics_reach_the_targets_only_at_a_sync(name, asked, cwd):
    norm = "nn.BatchNorm1d(outputs if linear is nn.Linear else 16, affine=False)"  # the critics' axis 1 is the batch
    module = edited(name, "nn.ReLU(inplace=True)", f"{norm}, nn.ReLU()")
    agent = module.Agent(module.Args(hidden_sizes=(8,)), Box(-9, 9, (5,)), Box(-1, 1, (3,)))
    networks = module.declare()["networks"].items()
    pairs = [(getattr(agent, online), getattr(agent, target)) for online, target in networks if target]
    batch = random_batch(5, 3, name=name)[0]
    agent.act(batch.observations)
    agent.update(batch, *asked)
    for network, target in pairs:
        assert next(network.buffers()).all()  # the running mean
        assert not next(target.buffers()).any()
    agent.sync_target()
    assert len(pairs) == (2 if name == "td3_continuous" else 1)
    for network, target in pairs:
        torch.testing.assert_close(dict(target.named_buffers()), dict(network.named_buffers()))


@each(SAC)
def test_log_probability_by_hand_and_when_saturated(name):
    array = jax.numpy.array if "jax" in name else torch.tensor
    mean, log_std, noise = (
        [[0.0], [0.5], [50.0], [-1e4]],
        [[0.0], [math.log(2)], [0.0], [0.0]],
        [[0.0], [0.25], [0], [0]],
    )
    actions, log_probs = script(name).squashed_gaussian(array(mean), array(log_std), array(noise))
    assert actions[:, 0].tolist() == pytest.approx([0, math.tanh(1), 1, -1])
    peak = -0.9189385  # log of 1 / sqrt(2 pi). For a large |u|, 1 - tanh(u)^2 is 4 exp(-2|u|).
    middle = peak - 0.03125 - math.log(2) - math.log(1 - math.tanh(1) ** 2)
    assert log_probs.tolist() == pytest.approx([peak, middle, peak + 100 - math.log(4), peak + 2e4 - math.log(4)], 1e-5)


@pytest.mark.parametrize(("autotune", "rms_norm"), [(True, False), (False, False), (True, True)])
def test_an_update_agrees_between_torch_and_jax(autotune, rms_norm):
    torch.manual_seed(0)
    flags = {"autotune": autotune, "tau": 0.3, "reward_scale": 0.4, "rms_norm": rms_norm}
    ours, twin = (script(name).Agent(tiny_args(name, **flags), Box(-9, 9, (5,)), Box(-1, 1, (3,))) for name in SAC)
    batch, noise = random_batch(5, 3)
    ours.noise, twin.noise = lambda rows: torch.tensor(noise).to(ours.device), lambda key, rows: (key, noise)
    for parameter in ours.targets.parameters():
        parameter.mul_(1.5)
    ours.temperature["log_alpha"].data.fill_(-0.7)

    def torch_state():
        return {
            "policy": to_flax(ours.policy.layers),
            "critics": to_flax(ours.critics.twins),
            "targets": to_flax(ours.targets.twins),
            "log_alpha": jax.numpy.float32(ours.temperature["log_alpha"].item()),
        }

    twin.state = twin.state._replace(**torch_state())
    assert ours.act(batch.observations) == pytest.approx(twin.act(batch.observations), abs=1e-5)
    for _ in range(2):
        metrics = [agent.update(batch, actor_steps=2, sync=True) for agent in (ours, twin)]
        mine, other = ({key: float(value) for key, value in values.items()} for values in metrics)
        assert mine == pytest.approx(other, rel=1e-4)
        assert ("alpha_loss" in mine) == autotune
    assert autotune or mine["alpha"] == pytest.approx(0.2)
    for part, tree in torch_state().items():
        jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), tree, getattr(twin.state, part))


@pytest.mark.cpu
@pytest.mark.parametrize("reward_scale", [1, 0.1])
def test_the_losses_agree_with_stable_baselines3(reward_scale, monkeypatch):
    env = gym.make("toy_envs:Toy-v0", action="six")
    args = tiny_args("sac_continuous", reward_scale=reward_scale)
    ours = script("sac_continuous").Agent(args, env.observation_space, env.action_space)
    oracle = sb3.SAC("MlpPolicy", env, 1e-3, 10, gamma=0.9, ent_coef="auto_0.5", policy_kwargs={"net_arch": [16, 16]})
    oracle.set_logger(Logger(None, []))
    ours.temperature["log_alpha"].data.fill_(math.log(0.5))
    for parameter in ours.targets.parameters():
        parameter.mul_(1.5)
    last = ours.policy.layers[-1]
    oracle.actor.latent_pi.load_state_dict(ours.policy.layers[:-1].state_dict())
    oracle.actor.mu.load_state_dict({"weight": last.weight[:6], "bias": last.bias[:6]})
    oracle.actor.log_std.load_state_dict({"weight": last.weight[6:], "bias": last.bias[6:]})
    for mine, theirs in [(ours.critics, oracle.critic), (ours.targets, oracle.critic_target)]:
        for index, network in enumerate(theirs.q_networks):
            for twins, layer in zip(mine.twins[::2], network[::2], strict=True):
                layer.load_state_dict({"weight": twins.weight[index].T, "bias": twins.bias[index, 0]})
    batch, noise = random_batch(2, 6)
    observations, actions, rewards, following, discounts = map(torch.tensor, batch)
    samples = ReplayBufferSamples(
        observations, actions, following, (discounts == 0)[:, None] * 1.0, reward_scale * rewards[:, None]
    )
    monkeypatch.setattr(oracle.replay_buffer, "sample", lambda *_, **__: samples)
    monkeypatch.setattr(torch.distributions.Normal, "rsample", lambda self: self.loc + self.scale * torch.tensor(noise))
    ours.noise = lambda rows: torch.tensor(noise)

    oracle.train(gradient_steps=1)
    metrics, expected = ours.update(batch, actor_steps=1, sync=False), oracle.logger.name_to_value
    for mine, theirs in [("qf", "critic"), ("actor", "actor"), ("alpha", "ent_coef")]:
        assert float(metrics[f"{mine}_loss"]) == pytest.approx(expected[f"train/{theirs}_loss"], rel=1e-3)


@each(SAC)
def test_the_actor_makes_its_number_of_steps(name, monkeypatch, cwd):
    calls = spy(monkeypatch, script(name), "train")
    folder = train(name, policy_frequency=5, policy_steps=3)
    arrays = Snapshot(script(name).runtime.algorithm(), {"agent": calls[0][2]}).arrays
    assert record(folder)["updates"] == 10
    assert arrays["agent/actor_optimizer/0/" + ("count" if "jax" in name else "step")] == 6


@each(SAC)
def test_a_run_keeps_the_scale_and_the_norm_of_the_critics_that_it_starts_from(name, cwd):
    source = str(train(name, reward_scale=0.1, rms_norm=True))
    config = record(train(name, init_from=source))["config"]
    assert (config["reward_scale"], config["rms_norm"]) == (0.1, True)


@each(SAC)
@pytest.mark.parametrize("rms_norm", [True, False])
def test_rms_norm_bounds_the_values_of_states_far_from_the_data(name, rms_norm):
    torch.manual_seed(0)
    agent = script(name).Agent(tiny_args(name, rms_norm=rms_norm), Box(-9, 9, (5,)), Box(-1, 1, (3,)))
    batch = random_batch(5, 3)[0]
    metrics = agent.update(batch._replace(observations=1e6 * batch.observations), actor_steps=0, sync=False)
    assert (float(metrics["qf_loss"]) < 100) == rms_norm


@each(SAC)
def test_no_n_step_return_runs_across_a_resume(name, monkeypatch, cwd):
    folder = train(name, {"lengths": [1000]}, n_step=3, gamma=0.5, keep_checkpoint=True, eval_episodes=0)
    calls = spy(monkeypatch, script(name), "train")
    resume(name, folder, total_timesteps=240)
    batch = calls[0][3].sample(5000, np.random.default_rng(0))
    first, last = batch.observations[:, -1], batch.next_observations[:, -1]  # the steps since the episode began
    assert set(zip(first, last, strict=True)) == {(step, min(step + 3, end)) for end in (50, 10) for step in range(end)}
    assert np.array_equal(batch.discounts, 0.5 ** (last - first))


@each(SAC + TD3)
@pytest.mark.parametrize("space", ["skewed", "tiny", "huge", "six", "box64"])
def test_the_ends_of_the_agents_range_are_the_bounds(name, space):
    space = make_space(space)
    actions = script(name).to_env_actions(np.float32([-1, 0, 1])[:, None].repeat(space.low.size, 1), space)
    assert all(space.contains(action) for action in actions)
    assert actions.dtype == space.dtype
    np.testing.assert_allclose(actions, [space.low, (space.low + space.high) / 2, space.high], atol=1e-7)


@each(SAC + TD3)
@pytest.mark.parametrize(
    ("space", "need"),
    [
        (Discrete(2), "Box of floats"),
        (Box(-3, 3, (2,), np.int32), "Box of floats"),
        (Box(0, np.inf, (2,)), "finite bounds"),
        (Box(-np.inf, 0, (2,), np.float16), "finite bounds"),
        (Box(np.finfo(np.float32).min, np.finfo(np.float32).max, (2,)), "finite bounds"),
    ],
)
def test_the_script_itself_refuses_actions_that_it_cannot_scale(name, space, need):
    def make_one(args):
        return gym.wrappers.TransformAction(gym.make("Pendulum-v1"), lambda action: action, space)

    with pytest.raises(ValueError, match=need) as refusal:
        script(name).join_envs(tiny_args(name), make_one)
    assert str(space) in str(refusal.value)


@each(SAC)
def test_the_optimum_is_found_and_alpha_behaves_alike_at_every_scale(name, cwd):
    alphas = []
    for action in ("skewed", "tiny", "huge"):
        toy = {"action": action, "bandit": True, "lengths": [1]}
        flags = {"total_timesteps": 700, "train_frequency": 1, "batch_size": 64, "policy_lr": 5e-3, "q_lr": 1e-2}
        folder = train(name, toy, hidden_sizes=(32, 32), **flags)
        assert record(folder)["eval_returns"][0] > -0.15  # the middle of the box scores -1.9
        alphas.append(scalars(folder)["losses/alpha"][-1][1])
    assert max(alphas) < 0.5
    assert alphas == pytest.approx([alphas[0]] * 3, rel=0.2)


@each(SAC)
def test_a_reloaded_policy_stays_in_bounds_on_huge_observations(name, monkeypatch, cwd):
    calls, toy = spy(monkeypatch, script(name), "train"), {"action": "six"}
    env = policy_env(name, tiny_args(name, toy))
    policy, agent = script(name).load_policy(train(name, toy), env), calls[0][2]
    for observation in np.float32([[0.1, 0.2], [1e6, -1e6], [-1e12, 3e11]]):
        if "jax" in name:
            mean = np.asarray(agent.actor.apply(agent.state.policy, observation[None])[0][0])
        else:
            mean = agent.policy(torch.tensor(observation[None], device=agent.device))[0][0].numpy(force=True)
        assert env.action_space.contains(policy(observation))
        assert policy(observation) == pytest.approx(0.2 + 0.5 * np.tanh(mean), abs=1e-6)
    assert env.action_space.contains(policy(np.float32([3e38, -3e38])))
    with pytest.raises(ValueError, match="finite"):
        policy(np.float32([np.inf, np.inf]))


def pendulum64():
    env = gym.make("Pendulum-v1")
    return gym.wrappers.TransformAction(env, lambda action: action, Box(-2, 2, (1,), np.float64))


gym.register("Pendulum64-v0", pendulum64)


@pytest.mark.parametrize("env_id", ["Pendulum64-v0", "HalfCheetah-v5", "LunarLanderContinuous-v3"])
def test_it_trains_on_float64_mujoco_and_box2d(env_id, cwd):
    """The scripts of continuous actions share the code that makes the environments and scales the actions."""
    result = record(train("sac_continuous", env_id=env_id))
    assert (result["status"], result["updates"], len(result["eval_returns"])) == ("finished", 10, 1)
