"""An exported policy acts in onnxruntime as `load_policy` does, or is refused."""

import json
import os
import shlex
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import gymnasium as gym
import numpy as np
import onnx
import onnxruntime
import pytest
from harness import ALL, CONTINUOUS, PIXEL, ROOT, edited, script, spy, tiny_args, tiny_flags, train
from stored_runs import IN_FORMAT_1

from cleanrl_scripts import export_onnx
from cleanrl_scripts.exporting import from_jax, load_model, onnx_checker
from cleanrl_scripts.exporting.graph_builder import Graph, TensorSpec

pytestmark = pytest.mark.usefixtures("cwd")
QUICK = {"total_timesteps": 8, "eval_episodes": 0}
RELU, DENSE_RELU = "nn.ReLU(inplace=True)", "features = nn.relu(nn.Dense(size)(features))"
MARKING = ("class Agent:", 'Path("imported").touch()\n\n\nclass Agent:')  # an edit that shows each import of a script
SCALING = "shares = (actions.reshape(-1, *space.shape) + 1) / 2"
RESIDUAL = """class Residual(nn.Linear):
    def forward(self, features):
        return features + super().forward(features).relu()


def make_network("""


def on_request(*values):
    return pytest.param(*values, marks=pytest.mark.on_request)


def export(run, *words):
    return export_onnx.main([str(run), "--output", "policy.onnx", *map(str, words)])


def session_of(run, *words):
    assert export(run, *words) == 0
    return onnxruntime.InferenceSession("policy.onnx")


def refusal(capsys, run, *words):
    capsys.readouterr()
    assert (export(run, *words), Path("policy.onnx").exists()) == (2, False)
    return capsys.readouterr().err


def printed_command(message):
    """The words after the module's name."""
    return shlex.split(message.rpartition(" -m cleanrl_scripts.export_onnx ")[2])


def scramble(module, monkeypatch):
    """In place of training: weights with which the action depends on the observation."""
    framework, rng = module.runtime.framework, np.random.default_rng(0)

    def loop(args, envs, agent, buffer, run):
        weights = framework.weights(agent)
        for key, array in weights.items():
            if "support" not in key and array.dtype == np.float32:
                noise = rng.normal(0, array.std() * 2 if array.ndim > 1 else 0.01, array.shape)
                if (array == 1).all():  # a norm's scales or variances
                    noise = rng.uniform(0.5, 1.5, array.shape)
                weights[key] = noise.astype(np.float32)
        framework.load_weights(agent, weights)

    monkeypatch.setattr(module, "train", loop)


def run_of_copy(name, changes, monkeypatch, toy=None, **flags):
    """The copy, and a scrambled run of it. Only the run's folder is left with the copy's text."""
    mine = edited(name, *changes)
    scramble(mine, monkeypatch)
    folder = mine.main(mine.Args(**tiny_flags(name, toy, eval_episodes=0, **flags)))
    Path("mine.py").unlink()
    Path("imported").unlink(missing_ok=True)
    return mine, folder


def assert_acts_alike(session, policy, observations):
    expected = np.array([policy(observation) for observation in observations])
    (actions,) = session.run(["action"], {"observation": observations})
    assert len(np.unique(expected)) > 1
    assert actions.dtype == expected.dtype and actions == pytest.approx(expected, abs=1e-4)


def assert_copy_is_exported(name, changes, monkeypatch, **flags):
    mine, folder = run_of_copy(name, changes, monkeypatch, **flags)
    policy = mine.load_policy(folder, mine.make_eval_env(mine.Args(**tiny_flags(name))))
    assert_acts_alike(session_of(folder), policy, np.random.default_rng(0).normal(size=(100, 2)).astype(np.float32))


@pytest.fixture
def become_a_stranger(monkeypatch, tmp_path):
    """After the call, the runs made so far are someone else's."""
    return lambda: monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "another user"))


@pytest.mark.parametrize("name", ["sac_continuous_jax", "sac_continuous"])
def test_an_actor_with_rms_norm_is_exported(name, monkeypatch):
    assert_copy_is_exported(name, [], monkeypatch, rms_norm=True)


IN_THE_SUITE = ["dqn_jax", "dqn_atari_jax", "rainbow_atari"]


@pytest.mark.parametrize("name", [name if name in IN_THE_SUITE else on_request(name) for name in ALL])
def test_every_script_is_exported(name, monkeypatch, capsys, cwd):
    scramble(script(name), monkeypatch)
    toy = {
        "observation": [40, 44, 3] if name in PIXEL else "matrix",
        "action": "box64" if name in CONTINUOUS else "offset",
    }
    flags = {"screen_size": (44, 52), "grayscale": name == "rainbow_atari", "frame_stack": 2} if name in PIXEL else {}
    folder, env = train(name, toy, eval_episodes=0, **flags), script(name).make_eval_env(tiny_args(name, toy, **flags))
    session, policy, rng = session_of(folder), script(name).load_policy(folder, env), np.random.default_rng(0)
    shape = (100, *env.observation_space.shape)
    if name in PIXEL:
        brightness = rng.random((100, shape[1], *[1] * (len(shape) - 2))) ** 3
        observations = (rng.random(shape) < brightness).astype(np.uint8) * 255
    else:
        observations = rng.normal(size=shape).astype(np.float32).round()
    assert_acts_alike(session, policy, observations)
    description = session.get_modelmeta().custom_metadata_map["observation"]
    assert description in capsys.readouterr().out and f"(batch, {shape[1]}, " in description
    onnx.checker.check_model("policy.onnx", full_check=True)
    written = Path("policy.onnx").read_bytes()
    assert not [path for path in (ROOT, sys.prefix, cwd) if str(path).encode() in written]


@pytest.mark.parametrize("name", ["sac_continuous", on_request("sac_continuous_jax")])
def test_normalisation_and_bounds_are_in_the_graph(name):
    task = {"env_id": "odd_envs:Gauge-v0", "env_kwargs": '{"action": "box"}'}
    folder = train(name, **task, normalize_observations=True, total_timesteps=100, eval_episodes=0)
    env = gym.make(task["env_id"], action="box")
    session, policy = session_of(folder), script(name).load_policy(folder, env)
    for size in (1, 100):
        observations = np.float32([env.reset(seed=seed)[0] * (1 + seed // 90) for seed in range(size)])
        (actions,) = session.run(None, {"observation": observations})
        assert actions == pytest.approx(np.array([policy(observation) for observation in observations]), abs=1e-5)
        assert all(map(env.action_space.contains, actions))


@pytest.mark.parametrize("name", [on_request("rainbow"), on_request("rainbow_atari")])
def test_rainbow_without_its_parts_is_exported(name, monkeypatch):
    scramble(script(name), monkeypatch)
    assert export(train(name, noisy=False, dueling=False, double_q=False, eval_episodes=0)) == 0


@pytest.mark.parametrize("name", ["dqn_jax", *map(on_request, ["dqn", "rainbow", "pqn"])])
def test_a_run_with_masks_takes_one(name):
    session = session_of(train(name, env_id="odd_envs:Masks-v0", **QUICK))
    (actions,) = session.run(None, {"observation": np.arange(3), "action_mask": np.eye(3, dtype=bool)})
    assert actions.tolist() == [1, 2, 3]


def test_a_mask_holds_the_flags_of_each_part_of_an_action_in_turn():
    task = {"env_id": "odd_envs:Quirky-v0", "env_kwargs": '{"action": "multi"}'}
    session = session_of(train("dqn_jax", **task, wrappers=("odd_envs:first_part_fixed",), **QUICK))
    masks = np.array([[1, 0, 0, 0, 0, 1, 0, 1], [0, 0, 1, 0, 1, 0, 1, 0]], bool)
    (actions,) = session.run(None, {"observation": np.ones((2, 4), np.float32), "action_mask": masks})
    assert actions.tolist() == [[-1, 2, 6], [1, 1, 5]]


def test_a_dict_is_taken_flattened():
    (port,) = session_of(train("dqn_jax", {"observation": "dict"}, **QUICK)).get_inputs()
    assert (port.type, port.shape) == ("tensor(float)", ["batch", 6])


@pytest.mark.parametrize("observation", ["vector", on_request("three"), on_request("matrix")])
def test_a_stack_of_observations_is_an_axis_with_the_oldest_first(observation):
    toy, flags = {"observation": observation}, {"frame_stack": 3, "normalize_observations": True}
    folder = train("td3_continuous", toy, **flags, total_timesteps=100, eval_episodes=0)
    env = gym.make("toy_envs:Toy-v0", **toy, action="box")
    session, policy = session_of(folder), script("td3_continuous").load_policy(folder, env)
    steps = np.array([np.full(env.observation_space.shape, step) for step in (2, 0, 1, 1)])
    stacks = steps[[[0, 0, 0], [0, 0, 1], [0, 1, 2], [1, 2, 3]]].astype(np.float32 if steps.ndim > 1 else np.int64)
    (actions,) = session.run(None, {"observation": stacks})
    assert len(np.unique(actions)) == 4
    assert actions == pytest.approx(np.array([policy(step) for step in steps]), abs=1e-5)


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        (
            "dqn",
            (
                *(RELU, "nn.BatchNorm1d(outputs), nn.GELU(), Residual(outputs, outputs), nn.LayerNorm(outputs)"),
                *("def make_network(", RESIDUAL),
            ),
        ),
        on_request("dqn", (RELU, "nn.Tanh(), nn.Dropout(0.5)")),
        on_request("sac_continuous", (RELU, "nn.SiLU()")),
        (
            "dqn_jax",
            (
                DENSE_RELU,
                "features = nn.gelu(nn.BatchNorm(use_running_average=True)(nn.Dense(size)(features)))\n"
                "            features = nn.LayerNorm()(features + nn.relu(nn.Dense(size)(features)))",
            ),
        ),
    ],
)
def test_an_edited_network_is_exported_from_its_own_runs_copy(name, changes, monkeypatch):
    assert_copy_is_exported(name, changes, monkeypatch)


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("dqn_jax", ('"actions":', '"play": lambda agent, seen: abs(agent.play(seen) - (seen[:, 0] > 0)), "actions":')),
        ("sac_continuous", (SCALING, "shares = (1 - actions.reshape(-1, *space.shape) / 2) / 2")),
    ],
)
def test_the_same_network_played_otherwise_is_exported_as_it_was_played(name, changes, monkeypatch):
    assert_copy_is_exported(name, changes, monkeypatch)


def test_a_bent_scaling_is_refused_even_where_the_policy_never_went(monkeypatch, capsys):
    bent = ("sac_continuous", (SCALING, f"{SCALING}\n    shares[abs(shares - 0.995) < 0.004] = 1"))
    _, folder = run_of_copy(*bent, monkeypatch)
    assert "to_env_actions does more than scale" in refusal(capsys, folder)
    lone = (folder / "model.safetensors").rename("lone.safetensors")
    assert "no copy of it shows how it scaled" in refusal(capsys, lone)


def test_a_copy_is_not_imported_if_our_script_proves_its_model(monkeypatch, become_a_stranger):
    _, folder = run_of_copy("dqn_jax", MARKING, monkeypatch, env_id="CartPole-v1")
    assert export(folder) == 0
    become_a_stranger()
    assert export(folder) == 0 and not Path("imported").exists()


@pytest.mark.parametrize(
    "edit", [(DENSE_RELU, DENSE_RELU.replace("relu", "tanh")), ('"name": "dqn_jax"', '"name": "mine"')]
)
def test_a_strangers_script_is_imported_only_when_it_is_named(edit, monkeypatch, capsys, become_a_stranger):
    _, folder = run_of_copy("dqn_jax", (*MARKING, *edit), monkeypatch)
    become_a_stranger()
    for _ in range(2):  # naming the environment's module once does not vouch for the script
        message = refusal(capsys, folder, "--env-id", "toy_envs:Toy-v0")
        assert "not signed with your key" in message and not Path("imported").exists()
    assert export_onnx.main(printed_command(message)) == 0 and Path("imported").exists()


def test_only_the_signed_text_of_a_copy_is_run(monkeypatch, capsys):
    _, folder = run_of_copy("dqn_jax", (DENSE_RELU, DENSE_RELU.replace("relu", "tanh")), monkeypatch)
    (copy,) = folder.glob("*.py")
    signed = copy.read_text()
    copy.write_text(signed.replace(*MARKING))
    assert "--script SCRIPT.py" in refusal(capsys, folder) and not Path("imported").exists()
    copy.write_text(signed)
    (folder / "runtime").mkdir()
    (folder / "runtime" / "beside.py").write_text("open('imported', 'w').close()")
    assert export(folder) == 0 and not Path("imported").exists()


def test_a_named_script_must_prove_the_model(capsys):
    folder = train("dqn_jax", **QUICK)
    edited("dqn_jax", DENSE_RELU, DENSE_RELU.replace("relu", "tanh"))
    assert "gives different outputs than when saved" in refusal(capsys, folder, "--script", "mine.py")
    assert "there is none at other.py" in refusal(capsys, folder, "--script", "other.py")
    Path("other.py").write_text("runtime = None")
    assert "does not define `runtime = Script(...)`" in refusal(capsys, folder, "--script", "other.py")


@pytest.mark.parametrize(
    "flags", [{"env_id": "helper:Toy-v0"}, {"env_id": "CartPole-v1", "wrappers": ("helper:wrap",)}]
)
def test_a_strangers_modules_are_imported_only_when_they_are_named(flags, monkeypatch, capsys, become_a_stranger, cwd):
    Path("helper.py").write_text("import toy_envs\n\ndef wrap(env):\n    return env\n")
    monkeypatch.syspath_prepend(cwd)
    folder = train("dqn_jax", **flags, **QUICK)
    assert export(folder) == 0
    del sys.modules["helper"]
    Path("policy.onnx").unlink()
    become_a_stranger()
    message = refusal(capsys, folder)
    assert "helper" not in sys.modules
    assert export_onnx.main(printed_command(message)) == 0 and sys.modules.pop("helper")


def test_secrets_are_asked_for_again_and_stay_out_of_the_file_and_of_messages(monkeypatch, capsys):
    def locked(api_key, url):
        if (api_key, url) != ("FAKE1", "tcp://me:FAKE2@sim"):
            raise gym.error.Error(f"{api_key} does not open {url}")
        return gym.make("CartPole-v1").unwrapped

    monkeypatch.setitem(gym.registry, "Locked-v0", gym.envs.registration.EnvSpec("Locked-v0", locked))
    settings = '{"api_key": "FAKE1", "url": "tcp://me:FAKE2@sim"}'
    folder = train("dqn_jax", env_id="Locked-v0", env_kwargs=settings, **QUICK)
    *words, places = printed_command(refusal(capsys, folder))
    assert json.loads(places) == {"api_key": "<secret>", "url": "tcp://me:<secret>@sim"}
    message = refusal(capsys, folder, "--env-kwargs", settings.replace("FAKE1", "FAKE3"))
    assert "does not open" in message and "FAKE" not in message
    assert export_onnx.main([*words, settings]) == 0
    assert b"FAKE" not in Path("policy.onnx").read_bytes() + capsys.readouterr().out.encode()


def unpack(archive, name):
    with tarfile.open(ROOT / "tests" / "samples" / f"{archive}.tar.xz") as file:
        file.extractall(members=[member for member in file if member.name.startswith(f"{name}/")], filter="data")
    config = json.loads(Path(name, "run.json").read_text())["config"]
    return [name, "--env-id", config["env_id"], "--wrappers", *config.get("wrappers", [])]


@pytest.mark.parametrize("name", [name if name == "dqn_jax" else on_request(name) for name in IN_FORMAT_1])
def test_a_released_scripts_model_is_exported(name):
    assert export(*unpack("format-1", name)) == 0


@pytest.mark.parametrize(
    "name",
    [
        "dqn_jax-masks",
        on_request("sac_continuous_jax-normalized"),
        *map(on_request, ["dqn-masks", "dqn-normalized", "pqn", "pqn-masks", "td3_continuous"]),
    ],
)
def test_a_released_models_graph_gives_the_actions_that_the_release_gave(name):
    session = session_of(*unpack("format-1-options", name))
    cases = json.loads(Path(name, "expected.json").read_text())["cases"]
    types = {"tensor(float)": np.float32, "tensor(int64)": np.int64, "tensor(bool)": bool}
    inputs = {
        port.name: np.array([case[port.name] for case in cases], types[port.type]) for port in session.get_inputs()
    }
    assert session.run(None, inputs)[0] == pytest.approx(np.array([case["action"] for case in cases]), abs=1e-4)


def test_an_edited_scripts_model_without_a_proof_is_refused(capsys):
    assert "--allow-changed-script" in refusal(capsys, *unpack("format-1-options", "dqn-tanh"))


def test_a_graph_that_acts_otherwise_is_not_written(monkeypatch, capsys):
    scramble(script("dqn_jax"), monkeypatch)
    monkeypatch.setitem(from_jax.ALIKE, "max", "Min")
    assert "does not act as the policy" in refusal(capsys, train("dqn_jax", eval_episodes=0))


@pytest.mark.parametrize(("gap", "is_tie"), [(1e-7, True), (1e-3, False)])
def test_only_a_near_tie_excuses_another_choice(gap, is_tie):
    graph = Graph()
    graph("ArgMax", "observation", axis=1, keepdims=0, name="action")
    model = graph.model({"observation": TensorSpec(np.float32, (3,))}, {"action": TensorSpec(np.int64, ())})
    steps = onnx_checker.Rollout({"observation": np.float32([[1, 0, 1 - gap], [0, 5, 0]])}, np.array([2, 1]))
    assert onnx_checker.are_tied(model, steps, np.arange(3)) == is_tie


@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [
        ("dqn_jax", (DENSE_RELU, "features = jnp.sort(nn.Dense(size)(features))"), "uses JAX's sort"),
        ("dqn_jax", ('"actions":', '"play": Agent.act, "actions":'), "JAX cannot trace"),
        on_request(
            "dqn",
            ("self.policy(observations).argmax(1)", "self.policy(observations * (observations.sum() or 1)).argmax(1)"),
            "torch.onnx.export cannot convert",
        ),
    ],
)
def test_what_cannot_be_converted_is_named(name, changes, cause, monkeypatch, capsys):
    assert cause in refusal(capsys, run_of_copy(name, changes, monkeypatch)[1])


def test_jaxs_primitives_keep_their_values():
    import flax.linen as nn
    import jax
    import jax.numpy as jnp

    rng = np.random.default_rng(0)
    kernel, table = np.float32(rng.normal(size=(2, 3, 2, 6))), np.float32(rng.normal(size=(5, 3)))
    activations = [nn.elu, nn.leaky_relu, nn.sigmoid, nn.silu, nn.softplus, nn.softmax, nn.log_softmax, jax.nn.mish]
    activations += [jnp.sin, jnp.cos, jnp.sign, jnp.abs, jnp.square, jax.lax.erf, jax.lax.stop_gradient]

    def play(_, images):  # (batch, 5, 6, 4)
        layout = ("NHWC", "HWIO", "NHWC")
        maps = jax.lax.conv_general_dilated(images, kernel, (2, 1), "SAME", None, (1, 2), layout, 2)
        parts = [activation(images) for activation in activations]
        parts += [maps, nn.gelu(images, approximate=False), jnp.abs(images) ** 1.5, images.clip(-0.5, 0.5)]
        parts += [jnp.einsum("bhwc,hk->bkcw", images, table), jnp.einsum("bhwc,bhwd->bcd", images, images)]
        parts += [images.std((1, 2)), images.min(1), images.argmin(2), images[:, 1::2, :, 0], jnp.ones_like(images)]
        parts += [jnp.where((images != 0) & ~(images <= -1) | (images >= 2), images, -images), *jnp.split(images, 2, 3)]
        return jnp.concatenate([part.reshape(images.shape[0], -1) for part in parts], 1)

    images, graph = np.float32(rng.normal(size=(7, 5, 6, 4))), Graph()
    expected = np.asarray(jax.jit(play)(None, images))
    outputs = {from_jax.add_play(graph, {"images": images}, play, None)[0]: TensorSpec(np.float32, expected.shape[1:])}
    (found,) = onnx_checker.run(graph.model({"images": TensorSpec(np.float32, (5, 6, 4))}, outputs), {"images": images})
    np.testing.assert_allclose(found, expected, atol=1e-5, rtol=1e-5)


def test_the_check_plays_on_the_cpu(monkeypatch):
    folder = train("dqn_jax", cuda=True, **QUICK)
    set_ups = spy(monkeypatch, script("dqn_jax").runtime.framework, "set_up")
    policies = spy(monkeypatch, load_model, "policy_from")
    assert export(folder) == 0
    assert [set_ups[0][0].cuda, policies[0][1].cuda] == [False, False]


@pytest.mark.parametrize(("set_by_user", "seen"), [({}, "1"), ({"ORT_DISABLE_TELEMETRY": "true"}, "true")])
def test_telemetry_is_off_before_onnxruntime_is_imported(set_by_user, seen):
    """A stand-in for onnxruntime ends the program with what it sees."""
    Path("onnxruntime.py").write_text("import os, sys\nsys.exit(os.environ.get('ORT_DISABLE_TELEMETRY', 'unset'))")
    variables = {name: value for name, value in os.environ.items() if name != "ORT_DISABLE_TELEMETRY"} | set_by_user
    command = [sys.executable, "-m", "cleanrl_scripts.export_onnx", "run", "--output", "policy.onnx"]
    assert subprocess.run(command, env=variables, capture_output=True, text=True).stderr.strip() == seen


def test_bad_input_is_named(capsys):
    assert "as a model" in refusal(capsys, "nowhere")
    folder = train("dqn_jax", **QUICK)
    assert "must be a JSON object" in refusal(capsys, folder, "--env-kwargs", "[1]")
    assert "must be a file ending in .onnx" in refusal(capsys, folder, "--output", "nowhere/policy.onnx")
    shutil.copy(folder / "run.json", folder / "model.safetensors")
    assert "as a model" in refusal(capsys, folder)


def test_a_missing_package_is_named(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    assert 'needs onnxruntime: pip install ".[onnx]" in a clone' in refusal(capsys, "anything")
