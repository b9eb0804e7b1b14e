"""What earlier releases stored still opens. The samples are never regenerated; a new format adds new ones.

Each is a tiny run on the toy environment, with a kept checkpoint, less its copy of the script. Its large weight
arrays were set to a repeating pattern before it was saved, so that the archive is small.
"""

import json
import tarfile

import numpy as np
import pytest
from harness import (
    RELEASED,
    ROOT,
    checkpoint_state,
    each,
    record,
    resume,
    same_weights,
    scalars,
    script,
    spy,
    weights,
)

FORMATS = range(1, script("dqn").FORMAT + 1)


@each(RELEASED)
@pytest.mark.parametrize("number", FORMATS)
def test_a_stored_run_evaluates_and_resumes(name, number, cwd, capsys, monkeypatch):
    with tarfile.open(ROOT / "tests" / "samples" / f"format-{number}.tar.xz") as archive:
        archive.extractall(filter="data")
    folder = cwd / name
    stored = record(folder)
    assert stored["format"] == number
    module, seen = script(name), {}
    agents = spy(monkeypatch, module, "policy_of")
    module.main(module.Args(eval=str(folder)))
    assert json.loads(capsys.readouterr().out)["returns"] == pytest.approx(stored["eval_returns"], rel=1e-4)
    assert same_weights(module.runtime.framework.weights(agents[0][2]), weights(folder))

    def train(args, envs, agent, buffer, run, real=module.train):
        with np.load(folder / "checkpoint.npz") as saved:
            loaded = run.learner.snapshot().arrays | module.runtime.framework.random_state()
            seen.update({key: np.array_equal(saved[key], loaded[key]) for key in saved if key != "state"})
        numbers = checkpoint_state(folder).get("buffer", {})
        assert numbers == {key: getattr(buffer, key) for key in numbers}
        real(args, envs, agent, buffer, run)

    monkeypatch.setattr(module, "train", train)
    resume(name, folder, total_timesteps=stored["global_step"] + 40)
    assert seen and all(seen.values())
    assert (record(folder)["status"], record(folder)["updates"]) == ("finished", stored["updates"] + 4)
    assert len(scalars(folder)["charts/episodic_return"]) == stored["global_step"] // 5 + 8
