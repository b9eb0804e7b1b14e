"""--help: three headings, and each flag's comment."""

import re
from dataclasses import fields
from pathlib import Path

import pytest
from harness import ALL, each, edited, script, source

from cleanrl_scripts.runtime.flags import definitions
from cleanrl_scripts.runtime.flags.command_line import parse_command_line


@pytest.fixture
def help_of(capsys, monkeypatch):
    """From a script's module to the text under each heading."""
    monkeypatch.setenv("COLUMNS", "100")  # in a wider terminal, the headings stand side by side

    def sections(module):
        with pytest.raises(SystemExit) as stop:
            parse_command_line(module.Args, ["--help"])
        assert stop.value.code == 0
        _, *parts = re.split(r"(?m)^(?:╭─)? (\w+) options [─ ]", capsys.readouterr().out)
        texts = [" ".join(text.replace("│", " ").split()) for text in parts[1::2]]
        return dict(zip(parts[::2], texts, strict=True))

    return sections


def heading_of(name, sections):
    (heading,) = [
        key for key, text in sections.items() if re.search(rf"--{name.replace('_', '-')}(, --no| [A-Z{{\[])", text)
    ]
    return heading


def letters(text):
    return re.sub(r"\W", "", text)


@each(ALL)
def test_each_flag_is_shown_with_its_comment_under_its_heading(name, help_of):
    sections, flags = help_of(script(name)), script(name).Args
    assert list(sections) == ["environment", "learning", "run"]
    own = re.search(r"(?s)\nclass Args.*?\n\n\n", source(name))[0]
    for flag in fields(flags):
        is_own = flag.name in flags.__annotations__
        owner = next(kind for kind in flags.__mro__ if flag.name in vars(kind).get("__annotations__", ()))
        text = own if is_own else Path(definitions.__file__).read_text().split(f"class {owner.__name__}:")[1]
        line = re.search(rf"(?m)^    {flag.name}: (?:.*\(\n)?.*  # (.+)$", text)
        assert line, f"{flag.name} has no comment"
        heading = heading_of(flag.name, sections)
        assert letters(line[1]) in letters(sections[heading]), flag.name
        if is_own:
            assert heading == re.findall(r"(?m)^    # (Environment|Learning|Run)$", own[: line.start()])[-1].lower()
    assert (heading_of("wrappers", sections), heading_of("resume", sections)) == ("environment", "run")


def test_a_copy_shows_its_own_flags_where_they_stand(help_of, cwd):
    mine = edited(
        "dqn",
        *("    num_envs: int", "    level: int = 3  # how hard the maze is\n    num_envs: int"),
        *("    gamma: float = 0.99", "    double_q: bool | None = None  # 50% less bias\n    gamma: float = 0.99"),
        *("    track: bool", "    note: str  # why this run was made\n    track: bool"),
        *("    tau: float", '    rho: int = 1\n    """in CleanRL\'s\n    style"""\n    tau: float'),
        *("    end_e: float", "    # said above,\n    # in two lines\n    eta: int = 2\n    end_e: float"),
    )
    sections = help_of(mine)
    assert "--level INT how hard the maze is (default: 3)" in sections["environment"]
    assert "--double-q, --no-double-q 50% less bias" in sections["learning"]
    assert "--rho INT in CleanRL's style (default: 1)" in sections["learning"]
    assert "--eta INT said above, in two lines (default: 2)" in sections["learning"]
    assert "--note STR why this run was made (required)" in sections["run"]


def test_a_limit_that_can_be_turned_off_says_so(help_of):
    assert "--max-grad-norm {None}|FLOAT" in help_of(script("pqn"))["learning"]
