import shlex
import sys

import pytest
from made_up_runs import call, read, with_verdicts
from sweep_helpers import command, commit, enter_project, records, write_env

from benchmark import compare
from benchmark.common.git import git
from benchmark.recipes import planted

RETURN = ("CartPole-v1", "return")


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    return enter_project(tmp_path, monkeypatch)


def run(*words):
    return with_verdicts(call(compare.main, *command(), "--check", *words), "figures/compare")


def edit(project, new):
    (project / "dqn.py").write_text((project / "dqn.py").read_text().replace("SCORE = 100", new))


@pytest.mark.slow
def test_an_unchanged_script_passes_however_its_seeds_vary():
    result = run("HEAD")
    assert (set(result.verdict.values()), result.code) == ({"no regression"}, 0)
    assert result.entry[RETURN]["candidate_values"] == [100, 200, 300, 400, 500]
    order = [f"{record['tags'][0][0]}{record['config']['seed']}" for record in records()]
    assert order == ["b1", "h1", "h2", "b2", "b3", "h3", "h4", "b4", "b5", "h5"]
    assert len(run("HEAD", "--num-seeds", "3").entry[RETURN]["candidate_values"]) == 3
    assert len(records()) == 10


@pytest.mark.slow
def test_an_edit_in_the_working_tree_is_the_head(project):
    edit(project, "SCORE = 1")
    result = run("v1", "--workers", "2")
    assert (result.verdict[RETURN], result.code) == ("regression", 1)
    assert "head (working tree) against the baseline base (v1)" in read(result, ".html")


@pytest.mark.slow
def test_two_revisions_ignore_the_working_tree(project):
    edit(project, "SCORE = 1")
    commit(project)
    (project / "dqn.py").unlink()
    entry = run("HEAD", "HEAD~1", "--num-seeds", "2").entry[RETURN]
    assert (entry["baseline_values"], entry["candidate_values"]) == ([1, 2], [100, 200])


def sides(result, env_id="maze:A-v0"):
    entry = result.entry[env_id, "return"]
    return entry["baseline_values"][0], entry["candidate_values"][0]


def test_an_edit_to_an_environments_module_is_a_regression(project):
    write_env(project)
    commit(project, "maze.py", "rewards.py")
    write_env(project, -1)
    result = run("HEAD", "--env-ids", "maze:A-v0")
    assert (sides(result), result.verdict["maze:A-v0", "return"], result.code) == ((100, -100), "regression", 1)
    assert "module rewards" in result.out and "noise" not in result.out
    assert git(project, "status", "--short", "-uno") == b" M rewards.py\n"


@pytest.mark.parametrize("changed", ["library/rewards.py", "work/factor.txt"])
def test_each_side_has_its_own_search_path_and_data(project, monkeypatch, changed):
    write_env(project / "library")
    (project / "library" / "rewards.py").write_text("FACTOR = 1 * int(open('factor.txt').read())\n")
    (project / "work").mkdir()
    (project / "work" / "factor.txt").write_text("1")
    commit(project, "library", "work")
    (project / changed).write_text((project / changed).read_text().replace("1", "-1"))
    monkeypatch.setenv("PYTHONPATH", str(project / "library"))
    monkeypatch.chdir(project / "work")
    text = f"{shlex.quote(sys.executable)} -S ../dqn.py --events ../events --runs-dir ../../{project.name}/elsewhere"
    assert sides(run("HEAD", "--command", text, "--env-ids", "maze:A-v0", "--num-seeds", "1")) == (100, -100)
    assert len(records(project / "elsewhere")) == 2


def test_a_submodule_and_a_second_repository_are_compared_too(project, monkeypatch, tmp_path_factory):
    outer = tmp_path_factory.mktemp("outer")
    write_env(inner := outer / "inner")
    for folder, names in [(inner, ["maze.py", "rewards.py"]), (outer, ["inner"])]:
        (folder / "dqn.py").touch()
        git(folder, "init")
        commit(folder, *names)
    write_env(inner, -1)
    monkeypatch.setenv("PYTHONPATH", str(inner))
    monkeypatch.chdir(outer)
    text = shlex.join([sys.executable, "-S", str(project / "dqn.py"), "--events", str(project / "events")])
    assert sides(run("HEAD", "--command", text, "--env-ids", "maze:A-v0", "--num-seeds", "1")) == (100, -100)


def test_a_module_outside_git_is_named_and_its_edit_is_run(project):
    words = ["HEAD", "--env-ids", "maze:A-v0", "--num-seeds", "1"]
    write_env(project)
    assert f"{project / 'rewards.py'} is in neither revision" in run(*words).out
    write_env(project, -1)
    assert sides(run(*words)) == (-100, -100)


def test_a_side_that_imports_from_the_working_tree_gives_no_verdict(project):
    write_env(project)
    edit(project, f"SCORE = 100; sys.path.insert(0, {str(project)!r})")
    commit(project, "maze.py", "rewards.py")
    result = run("HEAD", "--env-ids", "maze:A-v0", "--num-seeds", "1")
    assert (result.code, f"imported {project / 'maze.py'} itself" in result.err) == (2, True)


def test_a_script_without_a_runs_dir_is_compared_and_what_it_writes_is_kept(project):
    edit(project, "SCORE = 100; Path('notes.txt').write_text('kept')")
    result = run("v1", *command("--like-cleanrl"), "--num-seeds", "1")
    assert sides(result, "CartPole-v1") == (100, 100)
    assert [path.read_text() for path in project.glob("runs/.sweep/written/head-*/notes.txt")] == ["kept"]


def test_a_head_that_crashes_does_not_pass(project):
    edit(project, "import no_such_module")
    result = run("v1", "--num-seeds", "1")
    assert result.code == 3
    assert "No module named 'no_such_module'" in result.err


@pytest.mark.parametrize(
    ("words", "cause"),
    [(["v2"], "'v2' is not a revision"), (["v1", "--command", "alone.py"], "'alone.py' does not exist in git at v1")],
)
def test_bad_input_is_refused_before_anything_runs(project, words, cause):
    result = run(*words)
    assert result.code == 2
    assert cause in result.err
    assert not (project / "runs").exists()


def test_the_planted_faults_still_fit_dqn():
    original = planted.dqn_text()
    changed = [plant.apply(original) for plant in planted.PLANTS.values()]
    assert [text == original for text in changed] == [True, False, False]
    for text in changed:
        compile(text, "dqn.py", "exec")
