import pytest
from made_up_runs import call, read, with_verdicts
from sweep_helpers import command, commit, enter_project, records

from benchmark import compare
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


def test_a_head_that_crashes_does_not_pass(project):
    edit(project, "import no_such_module")
    result = run("v1", "--num-seeds", "1")
    assert result.code == 3
    assert "No module named 'no_such_module'" in result.err


@pytest.mark.parametrize(
    ("words", "cause"), [(["v2"], "'v2' is not a revision"), (["v1", "--command", "new.py"], "'new.py' does not exist")]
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
