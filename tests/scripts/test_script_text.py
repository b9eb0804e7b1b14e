"""What holds for the text of every script: one tail, twins that agree, and a head that lists what it needs."""

import ast
import itertools
import re
import sys
import tomllib
from collections import Counter
from dataclasses import fields
from functools import cache

from harness import ALL, ATARI, FRAMEWORKS, REPLAYING_PIXELS, ROOT, each, script, source
from packaging.requirements import Requirement

from cleanrl_scripts.runtime.storage.script_fingerprints import MARK

TRAITS = {
    "algorithm": lambda name: name.split("_")[0],
    "framework": lambda name: "jax" in name,
    "replay": lambda name: "pqn" not in name,
    "view": lambda name: "cameras" if name == "sac_pixels" else name in ATARI,
    "actions": lambda name: name.startswith(("sac", "td3", "xqc")),
    "goals": lambda name: name == "sac_her",
    "memory": lambda name: name == "pqn_recurrent",
    "normalised": lambda name: name == "xqc_continuous",
    "fast": lambda name: name.startswith("sac_continuous"),
}
# A definition is the same in all scripts that have it, except as far as these traits of theirs differ.
VARIES_BY = {
    "Args Agent make_network QNetwork td_loss train": "algorithm framework view goals memory",
    "Batch ReplayBuffer": "algorithm view goals memory",
    "explore": "algorithm view",
    "join_envs": "view actions goals",
    "NoisyLinear RainbowNetwork categorical_loss make_support recent_returns SupportFollower with_frame_stacks": "view",
    "Rollout": "view memory",
    "State choose_layers": "algorithm",
    "make_critics": "algorithm fast",
    "learn": "algorithm memory",
    "td_target MaskedNetwork squashed_gaussian descend": "framework",
    "Actor Critics": "framework view normalised fast",
    "mlp MLP": "fast",
    "actor_loss alpha_loss": "algorithm framework",
    "make_actor critic_loss": "algorithm framework fast",
    "epsilon_at": "replay",
}
DISTRIBUTIONS = {"PIL": "pillow", "ale_py": "ale-py", "pydantic_core": "pydantic", "google_crc32c": "google-crc32c"}
FRAMEWORK_PACKAGES = {"torch": {"torch"}, "jax": {"jax", "flax", "optax"}}


def framework_of(name):
    return "jax" if "jax" in name else "torch"


def algorithm_of(text):
    return MARK.split(text)[0]


def drift(sources):
    """Each definition above the marked line that differs between two scripts which should share it."""
    traits = {name: text.split() for names, text in VARIES_BY.items() for name in names.split()}
    definitions = {}
    for name, text in sources.items():
        nodes = [node for node in ast.parse(algorithm_of(text)).body if hasattr(node, "name")]
        lines = text.splitlines()
        definitions[name] = {node.name: lines[node.lineno - 1 : node.end_lineno] for node in nodes}
    return [
        f"{key}: {first} and {second}"
        for first, second in itertools.combinations(sources, 2)
        for key in definitions[first].keys() & definitions[second].keys()
        if definitions[first][key] != definitions[second][key]
        and all(TRAITS[trait](first) == TRAITS[trait](second) for trait in traits.get(key, []))
    ]


def test_the_tests_know_every_script():
    marked = [path.stem for path in (ROOT / "cleanrl_scripts").glob("*.py") if MARK.search(source(path.stem))]
    assert sorted(marked) == sorted(ALL)


@each(ALL)
def test_the_tail_is_the_same_in_every_script_of_a_framework(name):
    model = "dqn_jax" if "jax" in name else "dqn"
    ours, theirs = (source(each_name).split("# -------- From here on")[1] for each_name in (name, model))
    assert ours == theirs.replace("ReplayBuffer(", "Rollout(" if "pqn" in name else "ReplayBuffer(")
    assert len(MARK.findall(source(name))) == 1


def test_twins_have_not_drifted():
    assert drift({name: source(name) for name in ALL}) == []


def test_the_n_step_critic_loss_differs_from_the_one_step_loss_only_in_its_target():
    def statements(name):
        (loss,) = (node for node in ast.parse(source(name)).body if getattr(node, "name", "") == "critic_loss")
        return [line for line in ast.unparse(loss.body[1:]).splitlines() if not line.strip().startswith("targets =")]

    assert len(statements("sac_her")) > 5 and statements("sac_continuous") == statements("sac_her")


def test_drift_is_named():
    sources = {name: source(name) for name in FRAMEWORKS}
    sources["dqn"] = sources["dqn"].replace("self.added += 1", "self.added += 2")
    assert drift(sources) == ["ReplayBuffer: dqn and dqn_jax"]


def bound_names(node):
    """Those that a statement binds at the top level. `import a.b` and `import a.c` count as two names."""
    if isinstance(node, ast.FunctionDef | ast.ClassDef):
        return [node.name]
    if isinstance(node, ast.alias):
        return [node.asname or node.name]
    if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
        return [node.id]
    if isinstance(node, ast.comprehension):
        return []
    return [name for child in ast.iter_child_nodes(node) for name in bound_names(child)]


@each(ALL)
def test_no_name_is_bound_twice_but_the_guarded_import(name):
    counts = Counter(bound_names(ast.parse(source(name))))
    assert {key: count for key, count in counts.items() if count > 1} == {"RuntimeFlags": 2}


@each(ALL)
def test_the_algorithm_knows_nothing_of_the_runtime(name):
    flags = script(name).Args
    inherited = {flag.name for flag in fields(flags)} - flags.__annotations__.keys()
    nodes = list(ast.walk(ast.parse(algorithm_of(source(name)))))
    attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
    read = {node.attr for node in attributes if ast.unparse(node.value).endswith("args")}
    assert "gamma" in read and "resume" in inherited
    assert read & inherited == set()
    assert {node.id for node in nodes if isinstance(node, ast.Name)} & {"runtime", "Script", "Declaration"} == set()


def imported_packages(text):
    modules = set()
    for node in ast.walk(ast.parse(text)):
        if isinstance(node, ast.Import):
            modules |= {alias.name.partition(".")[0] for alias in node.names}
        elif isinstance(node, ast.ImportFrom) and node.level == 0:
            modules.add(node.module.partition(".")[0])
    return {DISTRIBUTIONS.get(module, module) for module in modules - sys.stdlib_module_names - {"cleanrl_scripts"}}


@cache
def runtime_packages():
    paths = (ROOT / "cleanrl_scripts" / "runtime").rglob("*.py")
    return set().union(*(imported_packages(path.read_text(encoding="utf-8")) for path in paths))


@each(ALL)
def test_the_inline_metadata_lists_all_that_the_script_and_its_runtime_import(name):
    block = re.match(r"# /// script\n(.*?)# ///\n", source(name), re.DOTALL)[1]
    declared = {Requirement(text).name for text in tomllib.loads(re.sub(r"(?m)^# ?", "", block))["dependencies"]}
    # The runtime imports these only for the scripts that need them, which test_processes.py shows.
    unused = FRAMEWORK_PACKAGES["torch" if "jax" in name else "jax"]
    unused = unused | (set() if name in ATARI else {"ale-py"}) | (set() if name in REPLAYING_PIXELS else {"lz4"})
    unused = unused | {"huggingface-hub", "huggingface_hub", "pygame", "pygame-ce"}  # for flags that name their extra
    unused = unused | {"envpool", "minari", "h5py"}
    own = imported_packages(source(name))
    declared -= {"gymnasium-robotics"}  # for a default environment
    assert declared == own | (runtime_packages() - unused)
    assert own & unused == set()

    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    installed = project["dependencies"] + project["optional-dependencies"][framework_of(name)]
    assert declared - {"imageio", "wandb"} <= {Requirement(text).name for text in installed}
