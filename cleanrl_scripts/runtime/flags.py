"""The flags that the runtime adds to an algorithm's own, and the command line."""

import re
import sys
from dataclasses import dataclass, fields, make_dataclass
from decimal import Decimal
from typing import Any

import tyro

from .ranges import Amount, Whole
from .stored import LATER_FLAGS


@dataclass
class ServiceFlags:
    async_envs: bool = False  # give each environment a process, for slow simulators (Atari has its own threads)
    wandb_project_name: str = "cleanRL"  # the W&B project
    wandb_entity: str | None = None  # the W&B team or user
    cuda: bool = True  # use a GPU if there is one


@dataclass
class RunFlags:
    save_model: bool = True  # write model.safetensors
    eval_episodes: Whole = 10  # episodes of evaluation after training; 0 skips it
    capture_video: bool = False  # record the evaluation
    eval: str | None = None  # do not train: evaluate this model or run folder
    resume: str | None = None  # carry on with this run folder
    checkpoint_seconds: Amount = 1800.0  # time between checkpoints; 0 writes one only when the run is stopped
    keep_checkpoint: bool = False  # keep a final checkpoint, so that the run can be extended


@dataclass
class GoalFlags:
    eval_frequency: Whole = 0  # steps between evaluations, of which the best is kept as a model; 0 makes none
    stop_at_return: float | None = None  # finish once such an evaluation's mean return reaches this
    init_from: str | None = None  # start from the weights in this model or run folder


@dataclass
class WrapperFlags:
    wrappers: tuple[str, ...] = ()  # each MODULE:NAME takes an environment and returns one; applied in order


def with_flags(own: type, *groups: type) -> type:
    """A dataclass that inherits the algorithm's flags and those of `groups`.

    Programs may pass flags by position, so each keeps its place, and those that came later go last.
    """
    added = [field.name for group in groups for field in fields(group)]
    names = [field.name for field in fields(own) if field.name not in added] + added
    names.remove("async_envs")
    names.insert(names.index("num_envs") + 1, "async_envs")
    names.sort(key=lambda name: list(LATER_FLAGS).index(name) if name in LATER_FLAGS else -1)
    order = make_dataclass("Order", [(name, Any, None) for name in names])  # a field stays where a base first has it
    origin = {key: value for key, value in vars(own).items() if key in ("__module__", "__doc__", "__firstlineno__")}
    return dataclass(type("Args", (own, *groups, order), origin))  # by its origin, tyro finds the flags' comments


def whole_number(words: list[str]) -> int:
    """An integer, which may be typed as 1e6 or 2.5e5."""
    if not re.fullmatch(r"\s*[-+]?\d[\d_]*(\.\d*)?([eE][-+]?\d\d?)?\s*", words[0]):
        raise ValueError(f"{words[0]!r} is not a whole number; write one as 1000000, 1_000_000 or 1e6")
    if (number := Decimal(words[0])) != int(number):
        raise ValueError(f"{words[0]!r} is not a whole number")
    return int(number)


def plain_switches(words: list[str], switches: set[str]) -> list[str]:
    """Turn `--track True` and `--cuda=False`, as older CleanRL commands have them, into `--track` and `--no-cuda`."""
    truths = dict.fromkeys(["true", "yes", "on", "1"], "--") | dict.fromkeys(["false", "no", "off", "0"], "--no-")
    plain, rest = [], list(words)
    while rest:
        word = rest.pop(0)
        flag, equals, value = word.partition("=")
        value = value if equals else "".join(rest[:1])
        if flag.startswith("--") and flag[2:].replace("-", "_") in switches and value.lower() in truths:
            word, rest = truths[value.lower()] + flag[2:], rest if equals else rest[1:]
        plain.append(word)
    return plain


def parse_command_line(flags: Any, words: list[str] | None = None, default: Any = None) -> tuple[Any, list[str]]:
    """The flags, and the names of those that were typed."""
    switches = {field.name for field in fields(flags) if field.type in (bool, "bool")}
    words = plain_switches(sys.argv[1:] if words is None else words, switches)
    registry = tyro.constructors.ConstructorRegistry()
    integer = tyro.constructors.PrimitiveConstructorSpec(
        nargs=1,
        metavar="INT",
        instance_from_str=whole_number,
        is_instance=lambda value: isinstance(value, int),
        str_from_instance=lambda value: [str(value)],
    )
    registry.primitive_rule(lambda info: integer if info.type is int else None)
    args = tyro.cli(flags, args=words, registry=registry, default=default or tyro.MISSING_NONPROP)
    typed = [re.split("[=.]", word[2:])[0].replace("-", "_") for word in words if word.startswith("--")]
    return args, typed + [name.removeprefix("no_") for name in typed]
