"""What people type and edit: destinations, home folders, counts, odd names, and run files changed by hand."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from made_up_runs import ROOT, add_cleanrl_run, add_group, add_run, call, read, report
from sweep_helpers import command, enter_project, records

from benchmark import compare, export, rlops, sweep
from benchmark.common import hardware
from benchmark.launch.command import split_words
from benchmark.recipes import rainbow
from benchmark.reports import openrlbenchmark_export as exporting
from benchmark.reports import tables
from cleanrl_scripts.runtime.storage.formats import AS_MADE

ONE_RUN = ["--env-ids", "A-v0", "--num-seeds", "1"]


@pytest.fixture
def project(tmp_path, monkeypatch):
    return enter_project(tmp_path, monkeypatch)


@pytest.mark.parametrize(
    ("main", "words"),
    [
        (rlops.main, ["--runs-dir", "nowhere", "--filters", "dqn"]),
        (export.main, ["--runs-dir", "nowhere", "--filters", "dqn"]),
        (compare.main, ["v1", *command()]),
    ],
)
@pytest.mark.parametrize(
    ("stem", "cause"),
    [
        ("figs/", "as in figs/compare"),
        ("", "is a folder"),
        ("dqn.py/x", "cannot write in dqn.py"),
        ("x" * 250, "at most"),
        ("taken", "cannot replace taken.png"),
    ],
)
def test_a_reports_destination_is_checked_first(project, main, words, stem, cause):
    (project / "taken.png").mkdir()
    before = set(project.iterdir())
    result = call(main, *words, "--output-filename", stem)
    assert (result.code, set(project.iterdir())) == (2, before)
    assert cause in result.err


@pytest.mark.parametrize(
    ("main", "words"),
    [(rainbow.main, ["--output-dir"]), (rainbow.main, ["--runs-dir"]), (sweep.main, [*command(), "--runs-dir"])],
)
def test_a_folder_is_checked_before_training(project, main, words):
    result = call(main, *words, "dqn.py/x")
    assert (result.code, (project / "runs").exists()) == (2, False)
    assert f"{words[-1]}: cannot write in" in result.err


def test_a_crash_keeps_its_traceback_and_is_no_regression(tmp_path, monkeypatch):
    add_run(tmp_path, "old", 1)
    monkeypatch.setattr(tables, "runtime_table", lambda *_: 1 / 0)
    result = report(tmp_path, filters=["dqn"])
    assert (result.code, "Traceback" in result.err, "ZeroDivisionError" in result.err) == (4, True, True)


def test_a_failure_of_openrlbenchmark_is_no_regression(tmp_path, monkeypatch):
    add_run(tmp_path, "old", 1)
    (python := tmp_path / "python").write_text('#!/bin/sh\ntest "$2" != -m\n')
    python.chmod(0o755)
    monkeypatch.setattr(exporting, "install", lambda venv: python)
    words = ["--runs-dir", tmp_path, "--output-filename", tmp_path / "x", "--rc.nsubsamples", "5"]
    result = call(export.main, "--filters", "dqn?cl=\udcff", *words)
    assert (result.code, "openrlbenchmark failed with exit code 1" in result.err) == (2, True)
    assert "Ignoring --rc.nsubsamples 5, since --rliable is not given" in result.err


def test_ignored_rliable_options_are_named(tmp_path):
    add_run(tmp_path, "old", 1)
    result = report(tmp_path, "--rc.nsubsamples", "5", "--rc.no-sample_efficiency_plots", filters=["dqn"])
    assert "Ignoring --rc.nsubsamples 5 --rc.no-sample-efficiency-plots" in result.err


@pytest.mark.parametrize("name", ["2024_01", "1e-3", "0.10", "007", "12", "true", "None"])
def test_a_cleanrl_name_that_looks_like_a_number_is_found(tmp_path, name):
    add_cleanrl_run(tmp_path, 1, 10_000, exp_name=name, note=name, sizes=(64, 64), rate=1e-05)
    result = report(tmp_path, filters=[f"{name}?note={name}&sizes=[64,64]&rate=0.00001"])
    assert read(result, ".csv").splitlines()[1] == "ALE/Pong-v5,1.00 ± 0.00"


def test_a_run_from_before_a_flag_has_the_value_that_it_was_made_with(tmp_path, monkeypatch):
    monkeypatch.setitem(AS_MADE, "later_flag", False)
    add_group(tmp_path, "old")
    add_group(tmp_path, "same", config={"later_flag": False})
    add_group(tmp_path, "new", config={"later_flag": True})
    assert "later_flag" not in report(tmp_path, filters=["dqn?tag=old", "dqn?tag=same"]).out
    assert ["setting", "later_flag", "false", "true", "all"] in map(str.split, report(tmp_path).out.splitlines())
    codes = [report(tmp_path, filters=[f"dqn?tag=old&later_flag={value}"]).code for value in (False, True)]
    assert codes == [0, 2]


def test_a_tilde_is_the_home_folder(project, monkeypatch):
    monkeypatch.setenv("HOME", str(project))
    assert call(sweep.main, "--command", "~/dqn.py --events=~/events --note ~", *ONE_RUN, "--runs-dir=~/x").code == 0
    assert records("x")[0]["config"]["note"] == "~"
    assert call(rlops.main, "--runs-dir=~/x", "--output-filename=~/y/z", "--filters", "dqn").code == 0
    assert (project / "y" / "z.csv").exists() and not (project / "~").exists()


def test_a_windows_command_keeps_its_backslashes(monkeypatch):
    monkeypatch.setattr(hardware, "WINDOWS", True)
    words = split_words(r'"C:\Program Files\python.exe" scripts\dqn.py --runs-dir \\host\runs #1')
    assert words == [r"C:\Program Files\python.exe", r"scripts\dqn.py", "--runs-dir", r"\\host\runs", "#1"]


@pytest.mark.slow
def test_names_that_are_not_utf8_reach_a_report(project):
    name = os.fsdecode(b"caf\xe9")
    assert call(sweep.main, *command(f"--exp-name {name}"), *ONE_RUN, "--tags", name).code == 0
    words = ["--runs-dir", "runs", "--filters", f"{name}?tag={name}", "--output-filename", name, "--ylabel", name]
    environment = os.environ | {"PYTHONPATH": str(ROOT), "PYTHONIOENCODING": "ascii:strict"}
    subprocess.run([sys.executable, "-m", "benchmark.rlops", *words, "--report"], env=environment, check=True)
    assert "A-v0__caf?__1" in Path(f"{name}.html").read_text(encoding="utf-8")


@pytest.mark.slow
def test_characters_that_the_font_lacks_give_one_warning(tmp_path, recwarn, caplog):
    add_run(tmp_path, "old", 1)
    result = report(tmp_path, "--ylabel", r"回报 $\tau$", filters=["dqn?cl=基线 🚀"], draw=True)
    (warning,) = result.err.splitlines()
    assert "font lacks 回 基 报 线 🚀" in warning
    assert (recwarn.list, caplog.messages) == ([], [])


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"status"', '"state"', "its run.json has no valid status"),
        ('"format": 3', '"format": "one"', 'its run.json has no valid format ("one")'),
        ('"format": 3', '"format": "1"', None),
        ('"format": 3', '"format": 1.0', None),
        ('"total_timesteps": 1000', '"total_timesteps": "1000"', None),
        ('"global_step": 1000', '"global_step": "1000"', None),
        ('"runtime_s": 600', '"runtime_s": NaN', "its run.json has no valid runtime_s (NaN)"),
        ('"seed": 1', '"seed": "1"', None),
        ('"seed": 1', '"seed": 1.0', None),
        ('"global_step": 1000', '"global_step": 1000.0', None),
        ('"exp_name": "dqn", ', "", None),
    ],
)
def test_a_run_json_that_was_edited_by_hand_counts_or_is_named(tmp_path, old, new, cause):
    add_group(tmp_path, "old")
    path = add_group(tmp_path, "new")[0] / "run.json"
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))
    result = report(tmp_path, "--check", "--paired")
    left_out = [(entry["run"], entry["reason"]) for entry in result.json["left_out"]]
    assert left_out == ([(str(path.parent), cause)] if cause else [])
    assert result.code == (3 if cause else 0)


@pytest.mark.parametrize(
    ("name", "content", "field"),
    [("sweep.json", {"hardware": "Xeon"}, "hardware"), ("../.sweep/job.json", {"config": {}, "tags": []}, "status")],
)
def test_a_sweeps_file_that_was_edited_by_hand_is_named(tmp_path, name, content, field):
    (tmp_path / ".sweep").mkdir()
    (path := (add_run(tmp_path, "old", 1) / name).resolve()).write_text(json.dumps(content))
    result = report(tmp_path, filters=["dqn"])
    assert (result.code, f"{path} has no valid {field}" in result.err) == (2, True)
