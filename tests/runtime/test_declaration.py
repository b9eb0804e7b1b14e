"""A faulty declaration is a mistake in code: a TypeError that says what is wrong."""

import re
import tarfile
from dataclasses import make_dataclass

import pytest
from harness import ALL, ROOT, each, edited, loaded, script

from cleanrl_scripts.runtime.declaration import with_defaults
from cleanrl_scripts.runtime.script import FlatTorchFlags, Script


def without(declaration, key):
    return {name: value for name, value in declaration.items() if name != key}


FAULTS = [
    ("dqn", lambda old: None, "the declaration must be a dictionary, not None"),
    ("dqn", lambda old: without(old, "train"), "the declaration lacks ['train']"),
    ("dqn", lambda old: without(old, "version"), "the declaration lacks ['version']"),
    ("dqn", lambda old: {"version": 3, "loop": print}, "has version 3, and this runtime reads (1, 2); upgrade"),
    ("dqn", lambda old: old | {"normalised": []}, "has the unknown ['normalised']"),
    ("dqn", lambda old: old | {"actions": "box"}, "\"actions\" must be one of ('discrete', 'masked', 'continuous')"),
    ("dqn", lambda old: old | {"train": "train"}, "\"train\" must be a function or class, not 'train'"),
    ("dqn", lambda old: old | {"flags": old["flags"]()}, '"flags" must be a class'),
    ("dqn", lambda old: old | {"normalized": "act"}, '"normalized" must be a list'),
    ("dqn", lambda old: old | {"networks": ["policy"]}, '"networks" must be a dictionary'),
    ("dqn", lambda old: old | {"networks": {"online": "target"}}, '"networks" lacks "policy"'),
    ("dqn", lambda old: old | {"observations": "images"}, 'needs "images" if'),
    ("dqn", lambda old: old | {"actions": "continuous"}, 'needs "to_env_actions"'),
    ("dqn", lambda old: old | {"learns_from": "rollouts"}, "its Args needs ['num_minibatches', 'num_steps']"),
    ("dqn", lambda old: old | {"ranges": {"gama": (0, 1)}}, '"ranges" has "gama", which is not in Args'),
    ("dqn", lambda old: old | {"ranges": {"gamma": 1}}, '"gamma" must be (least, greatest), not 1'),
    ("dqn", lambda old: old | {"flags": make_dataclass("Args", ["seed"])}, "inherits the runtime's flags"),
    ("dqn", lambda old: old | {"flags": type("Args", (old["flags"],), {"gamma": 0.5})}, "must be a @dataclass"),
    ("dqn", lambda old: old | {"flags": FlatTorchFlags}, "its Args needs ['batch_size', 'buffer_size', 'cuda'"),
    ("dqn_atari", lambda old: old | {"images": without(old["images"], "stack")}, "\"images\" lacks ['stack']"),
]


@pytest.mark.parametrize(("name", "change", "message"), FAULTS)
def test_a_fault_is_named(name, change, message, cwd):
    whole = with_defaults(script(name).declare(), vars(script(name)), "torch") | {"version": 1}
    runtime = Script(lambda: change(whole), "torch")
    with pytest.raises(TypeError, match=re.escape(message)):
        runtime.main(script(name).Args())
    assert not list(cwd.iterdir())


def test_a_default_that_the_script_has_no_name_for_is_named(cwd):
    mine = edited("dqn", "def train(", "def loop(")
    with pytest.raises(TypeError, match=re.escape("the declaration lacks ['train']")):
        mine.main(mine.Args())


@each(ALL)
def test_the_defaults_give_what_version_1_spelt_out(name, cwd):
    with tarfile.open(ROOT / "tests" / "samples" / "release-0.2.0.tar.xz") as archive:
        archive.extract(f"{name}/{name}.py", filter="data")
    old, new = loaded(cwd / name / f"{name}.py", "released").runtime.algorithm(), script(name).runtime.algorithm()
    assert (old.version, new.version) == (1, 2)

    def facts(algorithm):
        args, plain = new.flags(), ("observations", "actions", "learns_from", "skips_idle", "networks")
        functions = {key: value.__name__ for key, value in vars(algorithm).items() if hasattr(value, "__name__")}
        images = {key: getattr(value, "__name__", value) for key, value in (algorithm.images or {}).items()}
        decided = algorithm.warm_start(args), algorithm.one_thread(args)
        return functions, images, decided, [getattr(algorithm, key) for key in plain]

    assert facts(new)[1:] == facts(old)[1:] and facts(new)[0].keys() == facts(old)[0].keys()
    assert old.relatives.items() <= new.relatives.items()
