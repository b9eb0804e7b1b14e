"""What the tests of stored runs share."""

import json
import shlex
import sys
from pathlib import Path

import numpy as np

from cleanrl_scripts.runtime.flags.command_line import parse_command_line

IN_FORMAT_1 = ["dqn", "dqn_jax", "dqn_atari", "dqn_atari_jax", "rainbow", "rainbow_atari"]
IN_FORMAT_1 += ["sac_continuous", "sac_continuous_jax"]
IN_FORMAT_2 = [*IN_FORMAT_1, "td3_continuous", "pqn", "pqn_atari"]  # the scripts in those samples


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file() and path.name != ".lock"}


def arrays_in(path):
    with np.load(path) as saved:
        return {key: saved[key] for key in saved if key != "state"}


def returns_of(module, path, capsys, **flags):
    """What --eval prints."""
    module.main(module.Args(eval=str(path), **flags), given=flags)
    return json.loads(capsys.readouterr().out.splitlines()[-1])["returns"]


def printed_command(message):
    """The words after the script's name, in the command with which a message ends."""
    return shlex.split(message[message.rindex(shlex.quote(sys.executable)) :])[2:]


def run_words(module, words):
    return module.main(*parse_command_line(module.Args, words))
