"""A run says at its start when its many environments will gain it nothing."""

import pytest
from harness import script

from cleanrl_scripts.runtime.flags.command_line import parse_command_line
from cleanrl_scripts.runtime.flags.preset_files import with_preset

pytestmark = pytest.mark.usefixtures("cwd")


@pytest.mark.parametrize(
    ("name", "flags", "note"),
    [
        ("sac_continuous", "--num-envs 128", ("128 updates follow", "pass --preset fast")),
        ("sac_continuous", "--num-envs 128 --train-frequency 4 --gradient-steps 8", ("256 updates", "--preset fast")),
        ("dqn", "--num-envs 200", ("20 updates follow", "raise --train-frequency")),
        ("sac_continuous", "--num-envs 128 --preset fast", None),
        ("sac_continuous", "--num-envs 8", None),
        ("dqn", "--num-envs 200 --train-frequency 100", None),
        ("pqn", "--num-envs 128", None),
    ],
)
def test_the_note_names_the_way_that_gains(name, flags, note, capsys):
    env_id = "Pendulum-v1" if "sac" in name else "CartPole-v1"
    words = f"{flags} --env-id {env_id} --total-timesteps 10 --eval-episodes 0".split()
    script(name).main(*with_preset(*parse_command_line(script(name).Args, words), name))
    notes = [line for line in capsys.readouterr().out.splitlines() if "train no faster" in line]
    assert len(notes) == bool(note)
    assert all(words in notes[0] for words in note or ())
