"""Finds passwords and keys in --env-kwargs and --wrappers, and keeps them out of files and messages.

A flag's text is a JSON object (--env-kwargs) or MODULE:NAME=OBJECT (--wrappers).
"""

import json
import os
import re
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

HIDDEN = "<secret>"  # stands in a secret's place
SECRETS_VARIABLE = "CLEANRL_SECRETS"  # a JSON object from flags' texts without their secrets to the texts with them
PASSWORD = r"pass_?(?:word|wd|phrase|code)"
# Matched against a name in snake case. The first may stand anywhere in it, and the second must end it.
SECRET_PART = re.compile(rf"{PASSWORD}|secret|credential|authoriz")
SERVICE = r"api|access|private|licen[cs]e|service|session|signing|client|auth|ssh|aws|openai|anthropic|wandb"
SECRET_END = re.compile(
    rf"(?:{PASSWORD}|secrets?|token|pwd|(?<![a-z])(?:pass|pw|auth|cookies?|jwt|sig|signature)|(?:{SERVICE})_?keys?)"
    r"(?:_(?:value|string|str|id|data|hash))?_?\d*$"
)
KEY_OF_A_DICT = re.compile(r"(?:[a-z]{1,15}\d?(?:[_/.-]|$))+")  # such as desired_goal, or robot0_eef_pos
# Within a text. The last group of each is the secret, and what comes before it stays.
IN_TEXT = [
    re.compile(r"((?:^|://)[^/:\s]*:)(?!//)(\S+)(?=@)"),  # the password in a URL
    re.compile(r"(https?://)([^/:@\s]+)(?=@)"),  # a token as a URL's user
    re.compile(r"(\bBearer )(\S+)"),
    re.compile(r"()(\b(?:sk-|hf_|ghp_|github_pat_|glpat-|xox[bp]-|AKIA)(?=[\w-]*[A-Z\d])[\w-]{16,})"),
]
# name=value, "name": "value" or --name value, as in a connection string, a query or a command
VALUE = HIDDEN + r"""|"[^"]*"|'[^']*'|\{[^}]*\}|[^&;\s]+"""
SETTING = re.compile(rf"""(?<![\w.-])(--[\w-]+ +|[\w.-]+(?: *= *|["']? *: +))(?=({VALUE}))""")
SHORTEST = 4  # a shorter secret is not looked for in messages, where it would match ordinary words


def leaves_of(value: Any) -> list[str]:
    if isinstance(value, dict | list):
        parts = value.values() if isinstance(value, dict) else value
        return [leaf for part in parts for leaf in leaves_of(part)]
    return [str(value)]


def is_secret(name: str, value: Any) -> bool:
    """An empty value or a switch is none. Nor is a number such as a token_budget, a secret_length or a pad_token."""
    if value is None or value == "" or isinstance(value, bool):
        return False
    name = re.sub(r"(?<=[a-z])(?=[A-Z])|[\W_]+", "_", name).strip("_").lower()
    if isinstance(value, int | float):
        return bool(SECRET_END.search(name) and (abs(value) >= 1000 or re.search(f"{PASSWORD}|pwd", name)))
    is_odd_key = name.endswith("_key") and isinstance(value, str) and not KEY_OF_A_DICT.fullmatch(value)
    return bool(SECRET_PART.search(name) or SECRET_END.search(name) or is_odd_key)


def hidden_text(text: str, found: list[str]) -> str:
    for pattern in IN_TEXT:
        found += [match[2] for match in pattern.finditer(text)]
        text = pattern.sub(rf"\g<1>{HIDDEN}", text)
    shown, end = "", 0
    for match in SETTING.finditer(text):
        if match.start() >= end and is_secret(match[1], match[2]):
            found.append(match[2].strip("\"'{}"))
            shown, end = shown + text[end : match.end()] + HIDDEN, match.end(2)
    return shown + text[end:]


def hidden_value(value: Any, found: list[str]) -> Any:
    """A JSON value without its secrets, which are added to `found`."""
    if isinstance(value, list):
        return [hidden_value(part, found) for part in value]
    if isinstance(value, dict):
        secret = [name for name, part in value.items() if is_secret(name, part)]
        found += leaves_of([value[name] for name in secret])
        return {name: HIDDEN if name in secret else hidden_value(part, found) for name, part in value.items()}
    return hidden_text(value, found) if isinstance(value, str) else value


def parse_text(text: str) -> tuple[str, Any]:
    """What comes before a flag's JSON object, and the object."""
    name, brace, rest = text.partition("{")
    return name, json.loads(brace + rest) if brace else {}


def agrees(stored: Any, given: Any) -> bool:
    """Whether two JSON values are the same wherever the stored one has not hidden something."""
    if isinstance(stored, dict) and isinstance(given, dict):
        return stored.keys() == given.keys() and all(agrees(stored[name], given[name]) for name in stored)
    if isinstance(stored, list | tuple) and isinstance(given, list | tuple):
        return len(stored) == len(given) and all(map(agrees, stored, given))
    if isinstance(stored, str) and HIDDEN in stored:
        return bool(re.fullmatch(".*".join(map(re.escape, stored.split(HIDDEN))), str(given), re.DOTALL))
    return stored == given


def split_secrets(text: str) -> tuple[str, list[str]]:
    """A flag's text without its secrets, and the secrets. A text that has none stays as it was typed."""
    start, found = max(text.find("{"), 0), list[str]()
    try:
        value = json.loads(text[start:])
    except ValueError:  # it will be refused, and a message must not quote what may be a secret
        names = re.findall(r"[\w-]+", text[start:])
        is_suspect = "{" in text and (hidden_text(text, []) != text or any(is_secret(name, "?") for name in names))
        return (text[:start] + HIDDEN, [text[start:]]) if is_suspect else (text, [])
    shown = hidden_value(value, found)
    found = [secret for secret in found if secret != HIDDEN]
    return (text if shown == value else text[:start] + json.dumps(shown)), found


def without_secrets(text: str) -> str:
    return split_secrets(text)[0]


def with_secrets(text: str) -> str:
    """The text with the secrets that a sweep has handed over for it, if it has."""
    return json.loads(os.environ.get(SECRETS_VARIABLE) or "{}").get(text, text) if HIDDEN in text else text


def scrubbed(message: str, texts: Iterable[str]) -> str:
    """A message, such as an error's, without the secrets that are in these flags' texts."""
    secrets = {secret for text in texts for secret in split_secrets(text)[1] if len(secret) >= SHORTEST}
    spellings = {form for secret in secrets for form in (secret, repr(secret)[1:-1], json.dumps(secret)[1:-1])}
    for spelling in sorted(spellings, key=len, reverse=True):
        message = message.replace(spelling, HIDDEN)
    return message


def scrubbed_code(source: str, texts: Iterable[str]) -> str:
    """Only where a secret stands as a quoted value or in a URL, so that one such as "test" spoils no code."""
    for secret in {secret for text in texts for secret in split_secrets(text)[1] if len(secret) >= SHORTEST}:
        source = re.sub(rf"""(?<=["':=]){re.escape(secret)}(?=\\?["'@&;#](?!:))""", HIDDEN, source)
    return source


def scrub_error(error: BaseException | None, texts: Iterable[str]) -> None:
    """Take the secrets out of an error and all that it holds. Gymnasium, for one, quotes an environment's arguments."""
    texts, seen = list(texts), set[int]()

    def scrub(part: Any) -> Any:
        if not isinstance(part, BaseException):
            text = part if isinstance(part, str) else repr(part)
            clean = scrubbed(text, texts)
            return part if clean == text else clean
        if id(part) not in seen:
            seen.add(id(part))
            part.args = tuple(map(scrub, part.args))
            for name, value in message_parts(part).items():
                setattr(part, name, list(map(scrub, value)) if name == "__notes__" else scrub(value))
            for inner in (part.__cause__, part.__context__, *getattr(part, "exceptions", ())):
                scrub(inner)
        return part

    scrub(error)


def message_parts(error: BaseException) -> dict[str, Any]:
    """The attributes from which an error may make its message, beside `args`."""
    names = ("strerror", "filename", "filename2") if isinstance(error, OSError) else ()
    return {name: getattr(error, name) for name in names if getattr(error, name)} | vars(error)


@contextmanager
def hiding_secrets(texts: Sequence[str]) -> Iterator[None]:
    """From errors, and from warnings, which is how Gymnasium prints the traceback of a worker."""
    if not any(split_secrets(text)[1] for text in texts):
        yield
        return
    plain = warnings.formatwarning
    warnings.formatwarning = lambda *parts, **named: scrubbed(plain(*parts, **named), texts)
    try:
        yield
    except BaseException as error:
        scrub_error(error, texts)
        raise
    finally:
        warnings.formatwarning = plain
