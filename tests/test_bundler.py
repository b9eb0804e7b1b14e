"""Bundling a user's short script, and what the result does with the user's own flags and algorithm."""

import json
from pathlib import Path

import gymnasium as gym
import pytest
from harness import command_line, edited, exits, record, resume, script, short, tiny_flags, train

from cleanrl_scripts import bundle
from cleanrl_scripts.bundling import catalog
from cleanrl_scripts.runtime.source import fingerprint

pytestmark = pytest.mark.usefixtures("cwd")
TEXT = Path(short("dqn").__file__).read_text()
ANOTHER_TARGET = "next_q_values.amax(1)", "next_q_values.mean(1)"


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("def train(", "def learn(", "lacks train(args, envs, agent, buffer, run)"),
        (", vectorize: Any = gym.vector.SyncVectorEnv)", ")", "lacks make_envs(args, vectorize)"),
        ("def act(", "def choose(", "lacks Agent.act(observations)"),
        ("self.policy", "self.network", "lacks Agent.policy"),
        ("    seed: int = 1", "    key: int = 1", "lacks Args.seed"),
        ("steps = run.advance(", "steps = run.count(", "run.advance()"),
        ("The algorithm ends here", "Logs", "needs one line that begins"),
        ("def epsilon_at(", "def evaluate(", "the runtime has its own evaluate"),
        ("import random\n", "from numpy import random\n", "the runtime has its own random"),
        ("self.added += 1", "self.added += len(main.__name__)", "uses main from below the marked line"),
        ("class Batch(NamedTuple):", "class Batch(NamedTuple:", "line"),
    ],
)
def test_a_script_that_cannot_be_bundled_is_told_why(old, new, message, capsys):
    assert old in TEXT
    Path("mine.py").write_text(TEXT.replace(old, new))
    assert bundle.main(["mine.py", "--output", "full.py"]) == 2
    assert message in capsys.readouterr().err
    assert not Path("full.py").exists()


def test_only_a_built_script_is_overwritten(capsys):
    Path("mine.py").write_text(TEXT)
    assert [bundle.main(["mine.py", "--output", name]) for name in ("full.py", "full.py", "mine.py")] == [0, 0, 2]
    assert bundle.main(["full.py", "--output", "fuller.py"]) == 2
    assert Path("mine.py").read_text() == TEXT


def test_a_script_as_windows_saves_it_gives_the_same_file():
    outputs = []
    for content in (TEXT.encode(), TEXT.replace("\n", "\r\n").encode("utf-8-sig")):
        Path("mine.py").write_bytes(content)
        assert bundle.main(["mine.py", "--output", "full.py"]) == 0
        outputs.append(Path("full.py").read_bytes())
    assert outputs[0] == outputs[1]


def test_an_import_for_its_effect_is_kept():
    assert edited("dqn", "import tyro\n", "import tyro\nimport toy_envs\n").toy_envs


def test_an_algorithm_needs_no_buffer():
    lines = ["        buffer.add(Batch(observations, actions, rewards, next_observations, terminated))\n", ""]
    lines += ["buffer.sample(args.batch_size, run.rng)", "Batch(shown, actions, np.float32(rewards), shown, ended)"]
    mine = edited("dqn", "class ReplayBuffer:", "class Unused:", "buffer: ReplayBuffer", "buffer: None", *lines)
    folder = mine.main(mine.Args(**tiny_flags("dqn", keep_checkpoint=True)))
    assert record(mine.main(mine.Args(resume=str(folder), total_timesteps=300)))["updates"] == 20


def test_added_flags_of_any_type_survive_a_resume_and_the_stock_script_reads_the_model():
    types = """
import enum
from dataclasses import field
from typing import Annotated


class Colour(enum.Enum):
    RED = 1
    BLUE = 2


@dataclass(frozen=True)
class Pair:
    low: int = 0
    high: float = float("inf")


@dataclass
class Args:"""
    flags = """    colour: Colour = Colour.RED
    place: Path = Path("here")
    sizes: list[int] = field(default_factory=list)
    names: frozenset[str] = frozenset()
    table: dict[str, float] = field(default_factory=dict)
    pairs: tuple[tuple[int, int], ...] = ()
    pair: Pair = Pair()
    depth: Annotated[int, tyro.conf.arg(help="how deep")] = 1
    share: Annotated[float, "a note", "below 1", lambda value: value < 1] = 0.5
    quiet: tyro.conf.FlagConversionOff[bool] = False
    track: bool"""
    mine = edited("dqn", "\n@dataclass\nclass Args:", types, "    track: bool", flags)
    words = "--colour BLUE --place a/b --sizes 1 2 --names x y z --table a 1.5 --pairs 1 2 3 4 --pair.low 3 --depth 1e2"
    words = [*words.split(), "--quiet", "True", *command_line(tiny_flags("dqn", keep_checkpoint=True))]
    args, given = mine.parse_command_line(mine.Args, words)
    folder, seen = mine.main(args, given), []
    mine.train = lambda args, *_: seen.append(args)
    mine.main(mine.Args(resume=str(folder), total_timesteps=300))
    assert vars(seen[0]) == vars(args) | {"resume": str(folder), "total_timesteps": 300}
    assert (args.colour.name, args.pair.low, args.depth, args.quiet) == ("BLUE", 3, 100, True)
    with pytest.raises(SystemExit, match="--share must be below 1"):
        mine.main(mine.Args(share=2.0))
    env = gym.make("toy_envs:Toy-v0")
    assert env.action_space.contains(script("dqn").load_policy(folder, env)(env.reset()[0]))


@pytest.mark.parametrize(
    ("change", "warns"), [(ANOTHER_TARGET, True), (("# the Q-network", "# another comment\n"), False)]
)
def test_a_resume_with_another_algorithm_says_so(change, warns, capsys):
    folder, mine = train("dqn", keep_checkpoint=True), edited("dqn", *change)
    mine.main(mine.Args(resume=str(folder), total_timesteps=300))
    assert ("algorithm differs" in capsys.readouterr().err) == warns == ("resumed_with" in record(folder))


@pytest.mark.parametrize(
    ("released", "edit", "warns"), [(True, False, False), (False, False, True), (True, True, True)]
)
def test_a_run_without_a_fingerprint_is_known_by_its_copy_of_the_script(released, edit, warns, capsys, monkeypatch):
    folder, old = train("dqn", keep_checkpoint=True), TEXT.replace("shown", "new_observations")
    (folder / "run.json").write_text(json.dumps({k: v for k, v in record(folder).items() if k != "algorithm"}))
    (folder / "dqn.py").write_text(old)
    monkeypatch.setitem(catalog.RELEASED, "dqn", [fingerprint(old)] * released)
    mine = edited("dqn", *ANOTHER_TARGET * edit)
    mine.main(mine.Args(resume=str(folder), total_timesteps=300))
    assert ("algorithm differs" in capsys.readouterr().err) == warns


def test_a_short_scripts_run_cannot_be_resumed_and_says_why(capsys):
    folder = short("dqn").main(short("dqn").Args(total_timesteps=10))
    assert "short edition" in exits(2, capsys, resume, "dqn", folder)
