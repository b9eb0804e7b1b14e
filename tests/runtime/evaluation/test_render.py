"""--eval RUN --render, on SDL's display that is only in memory."""

import json

import numpy as np
import pygame
import pytest
from harness import exits, record, script, train

pytestmark = pytest.mark.usefixtures("cwd")


def watch(name, folder, **flags):
    return script(name).main(script(name).Args(eval=str(folder), render=True, **flags))


@pytest.fixture
def shown(monkeypatch):
    """Each frame on the screen, and the rate that it was held to."""
    frames, rates = [], []
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    monkeypatch.setattr(
        pygame.display, "flip", lambda: frames.append(pygame.surfarray.array3d(pygame.display.get_surface()))
    )
    monkeypatch.setattr(pygame.time, "Clock", type("Clock", (), {"tick": lambda self, rate: rates.append(rate)}))
    return frames, rates


@pytest.mark.parametrize(
    ("name", "flags", "rate"),
    [
        ("dqn", {}, 10),
        ("dqn_atari", {"env_id": "Breakout-v5", "env_kwargs": '{"max_num_frames_per_episode": 120}'}, 15),
    ],
)
def test_the_window_shows_the_evaluation_at_the_environments_pace(name, flags, rate, shown, capsys):
    folder = train(name, total_timesteps=8, **flags)
    watch(name, folder)
    frames, rates = shown
    assert json.loads(capsys.readouterr().out.splitlines()[-1])["returns"] == record(folder)["eval_returns"]
    assert len(frames) > 5 and not np.array_equal(frames[0], frames[-1]) and set(rates) == {rate}
    assert not (folder / "videos").exists()


def test_closing_the_window_ends_the_program(shown, capsys, monkeypatch):
    folder = train("dqn")
    monkeypatch.setattr(pygame.event, "get", lambda: [pygame.event.Event(pygame.QUIT)] * (len(shown[0]) == 2))
    exits(0, capsys, watch, "dqn", folder)
    assert len(shown[0]) == 2


def test_what_is_missing_is_named(shown, capsys, monkeypatch):
    assert "--eval" in exits(2, capsys, train, "dqn", render=True)
    assert "rgb_array" in exits(2, capsys, watch, "dqn", train("dqn", env_id="toy_envs:Unrenderable-v0"))
    monkeypatch.delenv("SDL_VIDEODRIVER")
    monkeypatch.setattr(pygame.display, "init", lambda: None)
    monkeypatch.setattr(pygame.display, "get_driver", lambda: "offscreen")
    assert "needs a display" in exits(2, capsys, watch, "dqn", train("dqn"))
