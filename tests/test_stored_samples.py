"""What earlier releases stored still opens. The samples are never regenerated; a new format adds new ones.

Each is a tiny run on the toy environment, with a kept checkpoint, less its copy of the script. Its large weight
arrays were set to a repeating pattern before it was saved, so that the archive is small.
"""

import json
import tarfile

import pytest
from harness import ALL, ROOT, each, record, resume, scalars, script

FORMATS = range(1, script("dqn").FORMAT + 1)


@each(ALL)
@pytest.mark.parametrize("number", FORMATS)
def test_a_stored_run_evaluates_and_resumes(name, number, cwd, capsys):
    with tarfile.open(ROOT / "tests" / "samples" / f"format-{number}.tar.xz") as archive:
        archive.extractall(filter="data")
    folder = cwd / name
    stored = record(folder)
    assert stored["format"] == number
    script(name).main(script(name).Args(eval=str(folder)))
    assert json.loads(capsys.readouterr().out)["returns"] == pytest.approx(stored["eval_returns"], rel=1e-4)
    resume(name, folder, total_timesteps=stored["global_step"] + 40)
    assert (record(folder)["status"], record(folder)["updates"]) == ("finished", stored["updates"] + 4)
    assert len(scalars(folder)["charts/episodic_return"]) == stored["global_step"] // 5 + 8
