"""--upload-model and hf://, with the real client against a stand-in on loopback."""

import json
import re
import shlex
import shutil
from pathlib import Path

import fake_hub
import gymnasium as gym
import pytest
from harness import edited, exits, only_run, record, resume, same_weights, script, spy, tiny_flags, train, weights
from markdown_it import MarkdownIt
from stored_runs import printed_command, run_words
from toy_envs import Toy

from cleanrl_scripts import export_onnx
from cleanrl_scripts.runtime.flags.command_line import parse_command_line
from cleanrl_scripts.runtime.hub_upload.model_card import block
from cleanrl_scripts.runtime.storage import signatures

pytestmark = pytest.mark.usefixtures("cwd", "hub")
REPO = "me/CartPole-v1-dqn-seed1"
gym.register("Configured-v0", lambda **settings: Toy(), disable_env_checker=True)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    server = fake_hub.start()
    with pytest.MonkeyPatch.context() as patch:  # the client reads these as it is imported
        patch.setenv("HF_ENDPOINT", server.url)
        patch.setenv("HF_HOME", str(tmp_path_factory.mktemp("hf")))
        for name in ("HF_HUB_DISABLE_TELEMETRY", "HF_HUB_DISABLE_XET", "HF_HUB_DISABLE_PROGRESS_BARS"):
            patch.setenv(name, "1")
        patch.setenv("NO_PROXY", "127.0.0.1")
        from huggingface_hub import constants

        assert server.url == constants.ENDPOINT
        yield server
    server.shutdown()


@pytest.fixture
def hub(server, monkeypatch):
    server.repos, server.is_full = {}, False
    monkeypatch.setenv("HF_TOKEN", "hf_writer")
    return server


def run_command(line):
    module = script("dqn")
    return module.main(*parse_command_line(module.Args, shlex.split(line)[2:]))


def commands_in(files):
    return re.findall(r"(?m)^python .*", files["README.md"].decode())


def test_an_uploaded_model_plays_and_retrains_by_the_commands_on_its_card(hub, capsys, monkeypatch):
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    folder = train("dqn", env_id="CartPole-v1", upload_model=True, capture_video=True)
    files, returns = hub.repos[REPO], record(folder)["eval_returns"]
    assert set(files) == {"model.safetensors", "run.json", "dqn.py", "replay.mp4", "README.md"}
    assert files["dqn.py"] == (folder / "dqn.py").read_bytes()
    assert f"return: {returns[0]:.1f}" in files["README.md"].decode()
    playing, retraining = commands_in(files)
    run_command(f"{playing} --capture-video")
    assert json.loads(capsys.readouterr().out.splitlines()[-1])["returns"] == returns
    assert len(list(Path("runs").glob("hf__*/videos/*.mp4"))) == 1
    assert same_weights(weights(run_command(retraining)), weights(folder))

    started = train("dqn", env_id="CartPole-v1", init_from=f"hf://{REPO}", learning_rate=0.0)
    assert same_weights(weights(started), weights(folder))
    assert record(started)["init_from"]["path"] == f"hf://{REPO}"
    env = gym.make("CartPole-v1")
    policies = [script("dqn").load_policy(source, env) for source in (folder, f"hf://{REPO}")]
    observations = [env.observation_space.sample().clip(-1, 1) for _ in range(20)]
    assert list(policies[0](observations)) == list(policies[1](observations))


def test_ones_own_model_from_the_hub_is_a_strangers_file(hub, capsys):
    train("dqn", upload_model=True, hf_entity="lab", seed=41)
    ((repo, files),) = hub.repos.items()
    assert repo == "lab/toy_envs-Toy-v0-dqn-seed41"
    assert "--env-id toy_envs:Toy-v0" in exits(2, capsys, run_command, f"python dqn.py --eval hf://{repo}")
    run_command(commands_in(files)[0])
    assert json.loads(capsys.readouterr().out)["returns"] == [5]


def test_nothing_uploaded_holds_a_secret_or_a_path_and_text_stays_text(hub, cwd):
    source = train("dqn", env_id="Configured-v0")
    odd = "```\n# <b>[x](y)"
    settings = {"api_key": "FAKE1", "url": "tcp://me:FAKE2@sim", "data": [str(cwd / "table.csv")]}
    flags = {"env_kwargs": json.dumps(settings), "runs_dir": str(cwd / "more"), "exp_name": odd}
    train("dqn", env_id="Configured-v0", upload_model=True, init_from=str(source), eval_frequency=200, **flags)
    (files,) = hub.repos.values()
    assert "best_model.safetensors" in files
    assert not [name for name, data in files.items() if re.search(b"FAKE|" + cwd.name.encode(), data)]
    assert json.loads(files["run.json"])["init_from"]["path"] == "model.safetensors"
    page = MarkdownIt().render(files["README.md"].decode())
    assert "<b>" not in page and "<a " not in page
    page = MarkdownIt().render(block(odd, "text"))
    assert "&lt;b&gt;[x](y)" in page and "<b>" not in page and "<a " not in page


@pytest.mark.parametrize(
    ("token", "flags", "cause"),
    [
        (None, {}, "hf auth login"),
        ("hf_expired", {}, "hf auth login"),
        ("hf_reader", {}, "only reads"),
        ("hf_writer", {"hf_entity": "others"}, "me, lab"),
        ("hf_writer", {"save_model": False}, "--no-save-model"),
    ],
)
def test_an_upload_that_cannot_work_is_refused_before_training(token, flags, cause, capsys, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", token or "")
    assert cause in exits(2, capsys, train, "dqn", upload_model=True, **flags)
    assert not Path("runs").exists()


def test_a_secret_or_a_path_in_the_script_is_not_published(cwd, capsys):
    defaults = [("""'{"token": "FAKE1"}'""", "a secret"), ("""'{"job": "q8Zr71xT"}'""", "default for job")]
    for text, cause in [*defaults, (f'"{{}}"  # sqlite:///{cwd}/x', "the path")]:
        module = edited("dqn", 'env_kwargs: str = "{}"', f"env_kwargs: str = {text}")
        assert cause in exits(2, capsys, module.main, module.Args(upload_model=True))


def test_a_failed_upload_loses_nothing_and_is_repeated_by_its_command(hub, capsys):
    hub.is_full = True
    message = exits(1, capsys, train, "dqn", env_id="CartPole-v1", upload_model=True)
    assert "Storage limit reached" in message and record(only_run())["status"] == "finished"
    hub.is_full = False
    resume("dqn", only_run())
    assert not hub.repos[REPO]
    run_command(message.splitlines()[-1].rpartition("again with: ")[2])
    assert "model.safetensors" in hub.repos[REPO]


def test_someone_elses_run_does_not_upload_itself(hub, monkeypatch, cwd):
    folder = train("dqn", env_id="CartPole-v1", upload_model=True)
    hub.repos.clear()
    monkeypatch.setenv("XDG_CONFIG_HOME", str(cwd / "another user"))
    resume("dqn", folder, total_timesteps=240)
    assert not hub.repos


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ({"eval": "hf://me/absent"}, "cannot download"),
        ({"eval": "hf://me"}, "USER/REPO"),
        ({"resume": "hf://me/x"}, "--init-from"),
    ],
)
def test_a_bad_source_is_named(flags, cause, capsys):
    assert cause in exits(2, capsys, script("dqn").main, script("dqn").Args(**flags))


def test_only_plainly_harmless_arguments_are_sent_and_the_others_are_named_first(hub, capsys):
    harmless = {"map_name": "8x8", "size": 3, "windy": True, "gain": [0.5, None], "desc": ["SFFH", "HFFG"]}
    harmless |= {"task": "PickCube", "render": {"mode": "rgb_array", "camera": "robot0_eye_in_hand"}}
    private = {"db": "sqlite:////home/FAKE/data.db", "command": "sim --model /home/FAKE/m.xml"}
    private |= {"weights": {"/home/FAKE/a.npy": 1}, "job": "k3J9xFAKEq7Lm2Zp8Rt5Vw1Y", "host": "db.FAKE.example"}
    wrapper = 'gymnasium.wrappers:TimeLimit={"max_episode_steps": 4}'
    settings = json.dumps(harmless | private | {"/home/FAKE": 1})
    flags = {"env_id": "Configured-v0", "wrappers": (wrapper,), "env_kwargs": settings}
    train("dqn", upload_model=True, **flags)
    assert capsys.readouterr().out.startswith(f"the upload will have <secret> in place of: {', '.join(private)}, an")
    (files,) = hub.repos.values()
    config = json.loads(files["run.json"])["config"]
    assert harmless.items() <= json.loads(config["env_kwargs"]).items() and config["wrappers"] == [wrapper]
    assert [name for name, data in files.items() if b"FAKE" in data] == []
    module, source = script("dqn"), {"eval": f"hf://{next(iter(hub.repos))}"}
    assert "<secret> filled in" in exits(2, capsys, module.main, module.Args(**source))
    module.main(module.Args(**source, **flags))
    assert json.loads(capsys.readouterr().out)["returns"] == [4]


@pytest.mark.parametrize("name", ["sac_continuous_jax", "sac_her"])
def test_a_run_that_starts_from_the_hub_has_the_critics_and_the_temperature(name, hub, monkeypatch):
    runtime, calls = script(name).runtime, spy(monkeypatch, script(name), "train")
    train(name, upload_model=True)
    folder = train(name, init_from=f"hf://{next(iter(hub.repos))}", seed=2, total_timesteps=8)
    networks = list(runtime.algorithm().networks)
    assert record(folder)["init_from"]["parts"] == networks and len(networks) == 3
    for network in networks:
        assert same_weights(*(runtime.framework.weights(call[2], network) for call in calls))


def test_a_second_upload_leaves_none_of_the_firsts_files_and_all_of_the_users(hub):
    mine = edited("dqn")
    flags = tiny_flags("dqn", exp_name="dqn", upload_model=True)
    mine.main(mine.Args(**flags, eval_frequency=100, capture_video=True))
    (files,) = hub.repos.values()
    assert {"best_model.safetensors", "replay.mp4", "mine.py"} < files.keys()
    files |= {"notes.txt": b"mine", "plot.py": b"pass"}
    train("dqn", **flags)
    assert set(files) == {"model.safetensors", "run.json", "dqn.py", "README.md", "notes.txt", "plot.py"}


def test_a_model_on_the_hub_is_exported():
    train("dqn", env_id="CartPole-v1", upload_model=True)
    assert export_onnx.main([f"hf://{REPO}", "--output", "policy.onnx"]) == 0 and Path("policy.onnx").exists()


def test_a_stopped_run_without_a_key_uploads_or_says_why_not(hub, monkeypatch, capsys):
    monkeypatch.setattr(signatures, "own_key", lambda create: None)
    message = exits(143, capsys, train, "dqn", {"fault": "SIGTERM", "fault_at": 30}, upload_model=True)
    resume("dqn", shutil.copytree(only_run(), "copy"), env_id="toy_envs:Toy-v0")
    assert "will not be uploaded" in capsys.readouterr().err and not hub.repos
    run_words(script("dqn"), printed_command(message))
    assert len(hub.repos) == 1
