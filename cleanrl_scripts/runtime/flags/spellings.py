"""Accepts other spellings of flags, such as `--env_id`, `1e6` and `--track True`. `benchmark` uses it too."""

import re
from collections.abc import Collection, Sequence
from decimal import Decimal

TRUTHS = dict.fromkeys(["true", "yes", "on", "1"], True) | dict.fromkeys(["false", "no", "off", "0"], False)


def hyphenated(word: str) -> str:
    """Turn `--env_id=a_b` into `--env-id=a_b`. Values stay as they are."""
    flag, equals, value = word.partition("=")
    return flag.replace("_", "-") + equals + value if flag.startswith("--") else word


def negated(flag: str) -> str:
    """The flag that turns a switch off: `--no-cuda` for `--cuda`, and `--pc.no-sharex` for `--pc.sharex`."""
    group, dot, name = flag.removeprefix("--").rpartition(".")
    return f"--{group}{dot}no-{name}"


def whole_number(text: str) -> int:
    """An integer, which may be typed as 1e6 or 2.5e5."""
    if not re.fullmatch(r"\s*[-+]?\d[\d_]*(\.\d*)?([eE][-+]?\d\d?)?\s*", text):
        raise ValueError(f"{text!r} is not a whole number; write one as 1000000, 1_000_000 or 1e6")
    number = Decimal(text)
    if number != int(number):
        raise ValueError(f"{text!r} is not a whole number")
    return int(number)


def plain_switches(words: Sequence[str], switches: Collection[str]) -> list[str]:
    """Turn `--track True` and `--cuda=False`, as older CleanRL commands have them, into `--track` and `--no-cuda`.

    `switches` names the flags that take no value, with underscores.
    """
    plain, rest = [], list(words)
    while rest:
        word = rest.pop(0)
        flag, equals, value = word.partition("=")
        value = value if equals else "".join(rest[:1])
        if flag.startswith("--") and flag[2:].replace("-", "_") in switches and value.lower() in TRUTHS:
            word = flag if TRUTHS[value.lower()] else negated(flag)
            rest = rest if equals else rest[1:]
        plain.append(word)
    return plain
