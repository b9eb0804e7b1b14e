"""Secrets among an environment's or a wrapper's arguments reach it, and no file or message."""

import json
import shutil
import traceback
import zipfile
from pathlib import Path

import pytest
from harness import (
    NUMPY,
    ROOT,
    command_line,
    edited,
    exits,
    finish,
    launch,
    only_run,
    record,
    resume,
    script,
    tiny_flags,
    train,
)
from private_envs import KEY, PASSWORD, TOKEN, URL
from stored_runs import contents, printed_command, returns_of, run_words

from cleanrl_scripts.runtime.flags import secrets
from cleanrl_scripts.runtime.flags.secrets import SECRETS_VARIABLE, scrub_error, without_secrets

pytestmark = pytest.mark.usefixtures("cwd")
SETTINGS = {"api_key": KEY, "url": URL, "goal_key": "target"}
STORED = {"api_key": "<secret>", "url": "tcp://me:<secret>@sim", "goal_key": "target"}
WRAPPER = f"private_envs:signed_in={json.dumps({'token': TOKEN})}"
SECRETS = {"auth": "a", "pwd": "b", "openai_key": "c", "password": 12, "authToken": 123456, "mapbox_key": "Xy1"}
BREAKS = {"fault": "raise", "fault_at": 30}


def private_flags(toy=None, **flags):
    own = {"env_id": "private_envs:Remote-v0", "env_kwargs": json.dumps(SETTINGS | (toy or {})), "wrappers": (WRAPPER,)}
    return own | flags


def assert_no_secret(*messages):
    """In these, or in any file under the current folder."""
    texts = contents(".") | {message: message.encode() for message in messages}
    for path in Path().rglob("*.npz"):
        with zipfile.ZipFile(path) as archive:
            texts |= {f"{path}/{member}": archive.read(member) for member in archive.namelist()}
    spellings = [secret.encode(encoding) for secret in (KEY, PASSWORD, TOKEN) for encoding in ("utf-8", "utf-32-le")]
    assert [place for place, text in texts.items() if any(secret in text for secret in spellings)] == []


def filled_in(words):
    for hidden, secret in [('key": "<secret>', KEY), ("me:<secret>", PASSWORD), ('token": "<secret>', TOKEN)]:
        words = [word.replace(hidden, hidden.replace("<secret>", secret)) for word in words]
    return words


def launch_private(name, flags, **options):
    shutil.copy(ROOT / "tests" / "support" / "private_envs.py", ".")
    return launch(name, *command_line(flags), **options)


@pytest.mark.slow
def test_a_tracked_run_whose_worker_fails_shows_and_writes_no_secret(monkeypatch):
    monkeypatch.delenv("WANDB_SILENT")
    flags = tiny_flags(NUMPY, **private_flags({"fault": "raise", "fault_at": 110}))
    out, err = finish(launch_private(NUMPY, flags | {"track": True, "async_envs": True, "num_envs": 1}), 1)
    assert "Traceback" in err and "tcp://me:<secret>@sim" in err and "fill in each <secret>" in err
    assert list(Path("wandb").glob("*/*.wandb")) and (only_run() / "checkpoint.npz").exists()
    assert_no_secret(out, err)


@pytest.mark.slow
def test_a_tracked_script_that_runs_alone_shows_and_writes_no_secret(monkeypatch, capsys):
    monkeypatch.delenv("WANDB_SILENT")
    flags = tiny_flags("dqn", **private_flags(track=True))
    del flags["wrappers"], flags["eval_episodes"]
    assert_no_secret(*finish(launch_private("dqn", flags, hide=["cleanrl_scripts"])))
    assert list(Path("wandb").glob("*/*.wandb"))
    assert json.loads(record(only_run())["config"]["env_kwargs"])["goal_key"] == "<secret>"
    assert "<secret> filled in" in exits(2, capsys, returns_of, script("dqn"), only_run(), capsys)


def test_eval_and_resume_ask_for_the_secrets_again(capsys):
    module, folder = script("dqn"), train("dqn", **private_flags(eval_frequency=100))
    config = record(folder)["config"]
    assert json.loads(config["env_kwargs"]) == STORED
    assert config["wrappers"] == ['private_envs:signed_in={"token": "<secret>"}']
    for flags in ({"eval": str(folder)}, {"resume": str(folder), "total_timesteps": 240}):
        refusal = exits(2, capsys, module.main, module.Args(**flags))
        assert "not stored" in exits(2, capsys, run_words, module, printed_command(refusal))
        run_words(module, filled_in(printed_command(refusal)))
        assert_no_secret(refusal, *capsys.readouterr())
    assert record(folder)["global_step"] == 240


def test_the_secrets_alone_are_enough_to_give_again(capsys):
    folder = train("dqn", **private_flags({"lengths": [7]}))
    given = json.dumps({"api_key": KEY, "url": URL})
    assert returns_of(script("dqn"), folder, capsys, env_kwargs=given, wrappers=(WRAPPER,)) == [7]


def test_the_command_that_resumes_shows_where_the_secrets_go(capsys):
    message = exits(143, capsys, train, "dqn", **private_flags({"fault": "SIGTERM", "fault_at": 30}))
    assert_no_secret(message)
    assert record(run_words(script("dqn"), filled_in(printed_command(message))))["status"] == "finished"


def test_secrets_may_come_in_a_variable_and_never_as_their_placeholder(monkeypatch, capsys):
    flags = private_flags(env_kwargs=json.dumps(STORED), wrappers=())
    assert "give the real value" in exits(2, capsys, train, "dqn", **flags)
    monkeypatch.setenv(SECRETS_VARIABLE, json.dumps({json.dumps(STORED): json.dumps(SETTINGS)}))
    assert record(resume("dqn", train("dqn", **flags), total_timesteps=240))["global_step"] == 240
    assert_no_secret(*capsys.readouterr())


@pytest.mark.parametrize(
    "flags",
    [
        private_flags({"goal_key": "wrong"}),
        private_flags({"unknown": 1}),
        private_flags(BREAKS),
        private_flags(env_kwargs=json.dumps(SETTINGS)[:-1]),
        private_flags(wrappers=(WRAPPER[:-1],)),
        private_flags(wrappers=(WRAPPER.replace(":", ".", 1),)),
        private_flags(wrappers=(WRAPPER.replace("token", "password"),)),
    ],
)
def test_no_error_quotes_a_secret(flags, capsys):
    with pytest.raises((SystemExit, TypeError, ConnectionError)) as caught:
        train("dqn", **flags)
    assert_no_secret(*capsys.readouterr(), *traceback.format_exception(caught.value))


def test_an_error_loses_its_secrets_wherever_it_keeps_them():
    class Refused(Exception):
        def __str__(self):
            return f"refused by {self.url}"

    refused = Refused()
    refused.url = URL
    refused.add_note(f"the key was {KEY}")
    group = ExceptionGroup("both failed", [refused, RuntimeError(ValueError([KEY]))])
    scrub_error(group, [json.dumps(SETTINGS)])
    text = "".join(traceback.format_exception(group))
    assert text.count("<secret>") == 3
    assert_no_secret(text)


def test_a_secret_in_a_flags_default_stays_out_of_the_scripts_copy():
    mine = edited("dqn", 'env_kwargs: str = "{}"', f"env_kwargs: str = '{json.dumps(SETTINGS)}'")
    flags = tiny_flags("dqn", **private_flags(wrappers=()))
    folder = mine.main(mine.Args(**flags))
    mine.main(mine.Args(resume=str(folder), total_timesteps=240), given=["env_kwargs"])
    Path("mine.py").unlink()
    assert_no_secret()
    assert json.dumps(STORED) in (folder / "mine.py").read_text()


@pytest.mark.parametrize(
    ("given", "stored"),
    [
        ({"HF_TOKEN": "x", "db": {"Password": 1234}}, {"HF_TOKEN": "<secret>", "db": {"Password": "<secret>"}}),
        ({"hosts": [{"apiKey": "x"}, "ws://a:p@ss@b/"]}, {"hosts": [{"apiKey": "<secret>"}, "ws://a:<secret>@b/"]}),
        ({"url": "https://sim/?access_token=x&n=1"}, {"url": "https://sim/?access_token=<secret>&n=1"}),
        ({"db": "host=db user=me password=FAKE1"}, {"db": "host=db user=me password=<secret>"}),
        ({"db": "Password=FAKE2;Server=db"}, {"db": "Password=<secret>;Server=db"}),
        ({"db": "UID=me;PWD={a;b};x=1 password = 'a b'"}, {"db": "UID=me;PWD=<secret>;x=1 password = <secret>"}),
        ({"git": "https://FAKE3@git.example/x"}, {"git": "https://<secret>@git.example/x"}),
        ({"db": "me:x@tcp(db)/a"}, {"db": "me:<secret>@tcp(db)/a"}),
        ({"run": "sim --api-key x --size 3"}, {"run": "sim --api-key <secret> --size 3"}),
        ({"text": '{"token": "x", "n": 1}'}, {"text": '{"token": <secret>, "n": 1}'}),
        (
            {"headers": ["X: Bearer x"], "name": "sk-A123456789012345x"},
            {"headers": ["X: Bearer <secret>"], "name": "<secret>"},
        ),
        (SECRETS, dict.fromkeys(SECRETS, "<secret>")),
        ({"token_budget": 10, "secret_length": 4, "pad_token": 0, "token_type": "word", "author": "me"}, None),
        ({"camera_key": "robot0_eye_in_hand", "key": "red", "bypass": "all", "git": "ssh://git@host/x"}, None),
        ({"goal_key": "a", "max_tokens": 5, "url": "tcp://sim:80/a", "use_token": True, "token": None}, None),
    ],
)
def test_what_counts_as_a_secret(given, stored):
    hidden = without_secrets(json.dumps(given))
    assert json.loads(hidden) == (stored or given) and without_secrets(hidden) == hidden


def test_a_run_resumes_with_a_value_that_its_release_took_for_a_secret(monkeypatch, capsys):
    with monkeypatch.context() as patch:
        patch.setattr(secrets, "is_secret", lambda name, value: name == "reward")
        folder = train("dqn", {"reward": 2})
    assert "not stored" in exits(2, capsys, resume, "dqn", folder, total_timesteps=240)
    assert record(resume("dqn", folder, total_timesteps=240, env_kwargs='{"reward": 2}'))["eval_returns"] == [10]
