"""Which runtime a script finds, wherever it lies: beside one, edited and far from one, or in a notebook."""

import json
import linecache
import os
import runpy
import shutil
import subprocess
import sys
from pathlib import Path
from types import ModuleType

import pytest
from harness import (
    FRAMEWORKS,
    ROOT,
    command_line,
    each,
    edited,
    exits,
    finish,
    loaded,
    only_run,
    record,
    same_weights,
    source,
    tiny_flags,
    train,
    weights,
    without_package,
)

pytestmark = pytest.mark.usefixtures("cwd")

# Each process that imports this runtime leaves a mark.
MARKING = "import os\nopen(f'used-by-{os.getpid()}', 'w').close()\n"


def clone(folder, addition):
    """dqn.py beside a copy of the runtime, whose __init__.py has this addition."""
    runtime = Path(folder, "runtime")
    shutil.copytree(ROOT / "cleanrl_scripts" / "runtime", runtime, ignore=shutil.ignore_patterns("__pycache__"))
    with (runtime / "__init__.py").open("a") as file:
        file.write(addition)
    shutil.copy(ROOT / "tests" / "support" / "toy_envs.py", ".")
    return shutil.copy(ROOT / "cleanrl_scripts" / "dqn.py", folder)


def python(*words):
    """With another release of the package installed, which must not be used."""
    Path("site/cleanrl_scripts").mkdir(parents=True)
    Path("site/cleanrl_scripts/__init__.py").write_text("raise RuntimeError('the installed release was used')")
    variables = os.environ | {"PYTHONPATH": str(Path("site").absolute())}
    return subprocess.Popen(
        [sys.executable, *words], env=variables, text=True, stdout=subprocess.PIPE, stderr=subprocess.PIPE
    )


@pytest.mark.slow
def test_a_script_and_its_workers_use_the_runtime_beside_it():
    path = clone("my agents-2", MARKING)
    finish(python(path, *command_line(tiny_flags("dqn", num_envs=1, async_envs=True))))
    assert record(only_run())["status"] == "finished"
    assert len(list(Path().glob("used-by-*"))) >= 2


@pytest.mark.slow
def test_so_do_the_workers_of_a_program_that_imports_the_script():
    clone(".", MARKING)
    flags = [tiny_flags("dqn", num_envs=1, **more) for more in ({"async_envs": True}, {"eval_frequency": 100})]
    finish(python("-c", f"import dqn\nfor flags in {flags}: dqn.main(dqn.Args(**flags))"))
    assert [record(folder)["status"] for folder in Path("runs").iterdir()] == ["finished"] * 2
    assert len(list(Path().glob("used-by-*"))) >= 3


@pytest.mark.slow
def test_a_runtime_beside_it_that_lacks_a_package_is_an_error():
    out, err = finish(python(clone("agents", "import not_installed\n")), 1)
    assert "No module named 'not_installed'" in err and out == ""
    assert not Path("runs").exists()


@each(FRAMEWORKS)
@pytest.mark.parametrize("module", ["cleanrl_scripts.runtime", "cleanrl_scripts.runtime.script"])
def test_an_installed_runtime_that_fails_to_import_is_an_error(name, module, monkeypatch):
    monkeypatch.delitem(sys.modules, "cleanrl_scripts.runtime.script", raising=False)
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ImportError, match=r"cleanrl_scripts\.runtime"):
        exec(source(name), {"__name__": "copy"})


def test_an_edited_copy_resumes_and_evaluates_and_so_does_the_copy_in_its_folder(capsys):
    mine = edited(
        "dqn",
        *("    track: bool", "    bonus: float = 0.0\n    track: bool"),
        *("batch.rewards, batch.terminated, args", "batch.rewards + args.bonus, batch.terminated, args"),
    )
    folder = mine.main(mine.Args(**tiny_flags("dqn", bonus=5.0, keep_checkpoint=True)))
    assert not same_weights(weights(folder), weights(train("dqn")))
    mine.main(mine.Args(resume=str(folder), total_timesteps=300))
    kept = runpy.run_path(str(folder / "mine.py"), run_name="mine")
    kept["main"](kept["Args"](resume=str(folder), total_timesteps=400))
    assert (record(folder)["updates"], record(folder)["config"]["bonus"]) == (30, 5)
    mine.main(mine.Args(eval=str(folder)))
    out, err = capsys.readouterr()
    assert json.loads(out.splitlines()[-1])["returns"] == [5] and "warning" not in err


@pytest.fixture(params=["with the package", "alone"])
def notebook(request, lone_run, monkeypatch):
    """A module whose `run_cell` does as IPython's does: it keeps the cell's text under a name that is no file's."""
    module = ModuleType("__main__")
    module.is_alone = request.param == "alone"
    monkeypatch.setitem(sys.modules, "__main__", without_package(module) if module.is_alone else module)
    monkeypatch.setattr(sys, "argv", ["ipykernel_launcher.py", "-f", "kernel.json"])

    def run_cell(text):
        name = f"/tmp/ipykernel_1/{abs(hash(text))}.py"
        monkeypatch.setitem(linecache.cache, name, (len(text), None, text.splitlines(keepends=True), name))
        exec(compile(text, name, "exec"), vars(module))

    module.run_cell = run_cell
    return module


SHORT_RUN = "folder = main(Args(total_timesteps=60, learning_starts=40, batch_size=4))"


@each(FRAMEWORKS)
def test_a_pasted_script_waits_for_main(name, notebook, capsys):
    notebook.run_cell(source(name))
    assert not Path("runs").exists() and capsys.readouterr().out == ""
    assert (notebook.runtime is None) == notebook.is_alone
    notebook.run_cell(SHORT_RUN)
    assert (record(notebook.folder)["status"], record(notebook.folder)["config"]["exp_name"]) == ("finished", name)
    if not notebook.is_alone:
        notebook.run_cell("main(Args(resume=str(folder), total_timesteps=120))")
        assert record(notebook.folder)["global_step"] == 120


def test_a_later_cell_can_redefine_train(notebook):
    notebook.run_cell(source("dqn"))
    notebook.run_cell(
        "old, calls = train, []\ndef train(*parts):\n    calls.append(parts[0].batch_size)\n    old(*parts)"
    )
    notebook.run_cell(SHORT_RUN)
    assert (notebook.calls, record(notebook.folder)["global_step"]) == ([4], 60)


@pytest.mark.parametrize("notebook", ["with the package"], indirect=True)
def test_a_pasted_script_can_give_its_environments_processes(notebook):
    notebook.run_cell(source("dqn"))
    notebook.run_cell(SHORT_RUN.replace("Args(", "Args(async_envs=True, "))
    assert record(notebook.folder)["status"] == "finished"


@pytest.mark.parametrize("notebook", ["with the package"], indirect=True)
@pytest.mark.parametrize(
    "edit",
    [
        "def td_target(next_q_values, rewards, terminated, gamma):\n    return scaled(rewards)",
        "def sync_target(self):\n    scaled(1)\nAgent.sync_target = sync_target",
    ],
)
def test_the_copy_of_a_notebooks_script_does_not_resume_a_run_of_its_later_cells(edit, notebook, capsys):
    notebook.run_cell(source("dqn"))
    fingerprints = set()
    for cell in ["", f"def scaled(x):\n    return 2 * x\n{edit}", "def scaled(x):\n    return 3 * x"]:
        notebook.run_cell(cell)
        notebook.run_cell(SHORT_RUN)
        fingerprints.add(record(notebook.folder)["algorithm"])
    assert len(fingerprints) == 3
    copy = loaded(notebook.folder / "dqn.py", "the_copy")
    assert "use the notebook" in exits(2, capsys, copy.main, copy.Args(resume=str(notebook.folder), total_timesteps=99))
    notebook.run_cell("main(Args(resume=str(folder), total_timesteps=120))")
    assert record(notebook.folder)["global_step"] == 120


def test_no_window_of_an_edited_buffer_runs_across_a_resume(capsys):
    """By the way that the manual's "What you add" shows."""
    mine = edited(
        "dqn",
        "        self.added = 0\n",
        "        self.added, self.window, self.windows = 0, [], []\n",
        "        self.added += 1\n",
        "        self.added += 1\n        self.window = [*self.window[-2:], int(transitions.observations[0, 0])]\n"
        "        self.windows.append(self.window)\n",
        "    while run.continues():\n",
        "    buffer.window = []\n    BUFFERS.append(buffer)\n    while run.continues():\n",
    )
    mine.BUFFERS, toy = [], {"lengths": [90], "fault": "SIGTERM", "fault_at": 30}
    exits(143, capsys, mine.main, mine.Args(**tiny_flags("dqn", toy)))
    Path("cure").touch()
    mine.main(mine.Args(resume=str(only_run())))
    assert mine.BUFFERS[1].windows[29:33] == [[27, 28, 29], [0], [0, 1], [0, 1, 2]]
