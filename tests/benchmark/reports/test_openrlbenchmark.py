"""Our runs in the hands of openrlbenchmark.

The tests on request install the real one on first use, where OPENRLBENCHMARK_VENV says or else where `export` does.
"""

import json
import os
import struct
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from made_up_runs import ROOT, add_run, call, read, report, with_verdicts
from wandb.proto.wandb_internal_pb2 import Record
from wandb_stand_in import remote_run, serving

from benchmark import export, rlops
from benchmark.reports.openrlbenchmark_export import DEFAULT_VENV, install

VENV = Path(os.environ.get("OPENRLBENCHMARK_VENV", DEFAULT_VENV))
TRACKED = ["?we=openrlbenchmark&wpn=cleanrl&ceik=env_id&cen=exp_name", "dqn?tag=tracked&cl=DQN"]


def offline_records(path):
    """W&B's offline file is a LevelDB log: 32 KiB blocks of fragments, each behind a 7-byte header."""
    data, position, pending = path.read_bytes(), 7, b""
    while position + 7 <= len(data):
        _, length, kind = struct.unpack_from("<IHB", data, position)
        pending += data[position + 7 : (position := position + 7 + length)]
        if kind in (1, 4):  # a whole record, or its last fragment
            yield Record.FromString(pending)
            pending = b""
        position += padding if (padding := -position % 32768) < 7 else 0


def as_dict(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


@pytest.fixture(scope="module")
def tracked(tmp_path_factory):
    """A real run with --track, and a stand-in server that holds what it sent."""
    folder = tmp_path_factory.mktemp("tracked")
    flags = "--total-timesteps 3000 --learning-starts 2900 --num-envs 4 --eval-episodes 2 --no-cuda --tags tracked"
    with pytest.MonkeyPatch.context() as monkeypatch, serving(folder, monkeypatch) as server:
        command = [sys.executable, ROOT / "cleanrl_scripts/dqn.py", *flags.split(), "--track"]
        subprocess.run(command, cwd=folder, env=os.environ | {"WANDB_MODE": "offline"}, check=True)
        config, tags, rows = {}, [], []
        for record in offline_records(next(folder.glob("wandb/offline-run-*/*.wandb"))):
            config |= as_dict([*record.run.config.update, *record.config.update])
            tags += record.run.tags
            rows.append(as_dict(record.history.item))
        server.runs.append(remote_run("tracked", config, tags, list(filter(None, rows))))
        yield folder


@pytest.mark.slow
def test_a_tracked_run_gives_the_same_table_from_wandb_as_from_its_folder(tracked):
    stem = tracked / "remote"
    remote = with_verdicts(call(rlops.main, "--filters", *TRACKED, "--scan-history", "--output-filename", stem), stem)
    local = report(tracked / "runs", filters=TRACKED)
    assert read(remote, ".csv") == read(local, ".csv")
    assert "n/a" not in read(local, ".csv")


@pytest.mark.on_request
def test_the_real_one_reads_a_tracked_run(tracked):
    flags = ["--filters", *TRACKED, "--env-ids", "CartPole-v1", "--pc.ncols", "1", "--output-filename", "real"]
    subprocess.run([install(VENV), "-m", "openrlbenchmark.rlops", *flags], cwd=tracked, check=True)
    assert (tracked / "real.csv").read_text() == read(report(tracked / "runs", filters=TRACKED), ".csv")


@pytest.mark.on_request
@pytest.mark.parametrize("env_ids", [["Pong-v5", "Acrobot-v1", "ALE/Pong-v5"], ["Acrobot-v1"]])
def test_the_real_ones_return_table_equals_ours(tmp_path, env_ids):
    rng = np.random.default_rng(0)
    for env_id in ("PongNoFrameskip-v4", "Acrobot-v1", "ALE/Pong-v5"):
        for tags in (["old"], ["new", "second"], ["new"]):
            for seed, episodes in enumerate([60, 300, 500]):
                add_run(tmp_path, "", list(rng.normal(-50, 90, episodes)), seed, env_id, tags=tags)
        add_run(tmp_path, "old", 1e6, 9, env_id, status="failed")
    filters = ["dqn?tag=old", "dqn?tag=new&tag=second&seed=0&seed=2&cl=New, %26 better"]
    flags = ["--env-ids", *env_ids, "--metric-last-n-average-window", "80", "--rolling", "10"]
    places = ["--runs-dir", tmp_path, "--venv", VENV, "--output-filename", tmp_path / "real"]
    assert call(export.main, "--filters", *filters, *flags, *places).code == 0
    assert (tmp_path / "real.csv").read_text() == read(report(tmp_path, *flags, filters=filters), ".csv")


def test_export_refuses_an_experiment_without_a_finished_run(tmp_path):
    add_run(tmp_path, "old", 1, status="failed")
    result = call(export.main, "--filters", "dqn", "--runs-dir", tmp_path, "--venv", tmp_path / "venv")
    assert (result.code, (tmp_path / "venv").exists()) == (2, False)
    assert "no finished run on CartPole-v1" in result.err
