"""What all the commands share: they run as modules, read flags as the scripts do, and know Atari's ids."""

import runpy
import sys

import pytest
from made_up_runs import ROOT

from benchmark.common import atari_ids
from benchmark.common.cli import Parser, at_least

COMMANDS = sorted(path.stem for path in (ROOT / "benchmark").glob("[a-z]*.py"))


@pytest.mark.filterwarnings("ignore:.*found in sys.modules")
@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_runs_as_a_module(command, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [command, "--help"])
    with pytest.raises(SystemExit, match="0"):
        runpy.run_module(f"benchmark.{command}", run_name="__main__")
    assert capsys.readouterr().out.startswith("usage: ")


def parse(*words):
    parser = Parser(None)
    parser.add_argument("revision", nargs="?")
    parser.add_argument("--row-count", type=at_least(1))
    parser.add_switch("--check", "--pc.check", help="")
    return parser.parse(words)


def test_counts_in_other_spellings():
    counts = [parse("--row_count", text).row_count for text in ("1e6", "1_000", "128.0", str(2**60 + 1))]
    assert list(map(repr, counts)) == ["1000000", "1000", "128", str(2**60 + 1)]


@pytest.mark.parametrize(
    ("words", "check", "revision"),
    [
        ("--check True", True, None),
        ("--check --check=off", False, None),
        ("--check --no-check", False, None),
        ("--check --pc.check False main", False, "main"),
        ("--check main", True, "main"),
    ],
)
def test_switches_in_other_spellings(words, check, revision):
    args = parse(*words.split())
    assert (args.check, args.revision) == (check, revision)


@pytest.mark.parametrize(("text", "cause"), [("2.5", "a whole number"), ("1M", "or 1e6"), ("0", "1 or more")])
def test_a_bad_count_is_told_what_works(text, cause, capsys):
    with pytest.raises(SystemExit, match="2"):
        parse("--row-count", text)
    assert cause in capsys.readouterr().err


@pytest.mark.parametrize(
    ("env_id", "game", "sticky"),
    [
        ("Pong-v5", "Pong", False),
        ("BeamRiderNoFrameskip-v4", "BeamRider", False),
        ("ale_py:ALE/Pong-v5", "Pong", True),
        ("Hopper-v5", None, False),
        ("CartPole-v1", None, False),
    ],
)
def test_atari_ids(env_id, game, sticky):
    assert (atari_ids.game(env_id), atari_ids.is_sticky(env_id)) == (game, sticky)
