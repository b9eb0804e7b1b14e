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
NAMES = r"pass(?:word|wd|phrase)|secret|credential|authoriz|token(?![a-z])|(?:api|access|private|license).?key"
SECRET_NAME = re.compile(NAMES, re.IGNORECASE)
URL_PASSWORD = re.compile(r"(://[^/:\s]*:)(\S+)(?=@)")
URL_PARAMETER = re.compile(rf"([?&;][\w.-]*(?:{NAMES})[\w.-]*=)([^&;#\s]+)", re.IGNORECASE)
SHORTEST = 4  # a shorter secret is not looked for in messages, where it would match ordinary words


def leaves_of(value: Any) -> list[str]:
    if isinstance(value, dict | list):
        parts = value.values() if isinstance(value, dict) else value
        return [leaf for part in parts for leaf in leaves_of(part)]
    return [str(value)]


def hidden_value(value: Any, found: list[str]) -> Any:
    """A JSON value without its secrets, which are added to `found`. An empty value or a switch is no secret."""
    if isinstance(value, list):
        return [hidden_value(part, found) for part in value]
    if isinstance(value, dict):
        shown = {}
        for name, part in value.items():
            is_secret = SECRET_NAME.search(name) and part not in (None, "") and not isinstance(part, bool)
            found += leaves_of(part) if is_secret else []
            shown[name] = HIDDEN if is_secret else hidden_value(part, found)
        return shown
    if isinstance(value, str):
        for pattern in (URL_PASSWORD, URL_PARAMETER):
            found += [match[2] for match in pattern.finditer(value)]
            value = pattern.sub(rf"\g<1>{HIDDEN}", value)
    return value


def split_secrets(text: str) -> tuple[str, list[str]]:
    """A flag's text without its secrets, and the secrets. A text that has none stays as it was typed."""
    start, found = max(text.find("{"), 0), list[str]()
    try:
        value = json.loads(text[start:])
    except ValueError:  # it will be refused, and a message must not quote what may be a secret
        is_suspect = "{" in text and (SECRET_NAME.search(text[start:]) or URL_PASSWORD.search(text))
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
