"""Secrets among an environment's or a wrapper's arguments. They reach the environment, and no file or message.

A flag's text is a JSON object (--env-kwargs) or MODULE:NAME=OBJECT (--wrappers).
"""

import json
import os
import re
from collections.abc import Iterable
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


def scrub_error(error: BaseException | None, texts: Iterable[str]) -> None:
    """Take the secrets out of an error and its causes. Gymnasium, for one, quotes an environment's arguments."""
    texts, seen = list(texts), set[int]()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        error.args = tuple(scrubbed(part, texts) if isinstance(part, str) else part for part in error.args)
        error = error.__cause__ or error.__context__
