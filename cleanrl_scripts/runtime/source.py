"""A script's own text, by which a resume tells whether the algorithm is still the run's."""

import ast
import hashlib
import linecache
import re
import tokenize
from functools import cache
from io import StringIO
from pathlib import Path
from typing import Any

from .errors import warn
from .interface import Script

MARK = re.compile(r"^# =+ The algorithm\sends here\b.*\n", re.MULTILINE)


def source_of(script: Script) -> str:
    """The text of the file or notebook cell; empty where Python has not kept it."""
    return "".join(linecache.getlines(script.names.get("__file__") or script["main"].__code__.co_filename))


@cache
def fingerprint(source: str) -> str:
    """A digest of the code above the marked line, whatever its imports, comments, docstrings and layout."""
    algorithm = MARK.split(source)[0]
    lines = StringIO(algorithm).readlines()
    for token in tokenize.generate_tokens(StringIO(algorithm).readline):
        if token.type == tokenize.COMMENT:
            lines[token.start[0] - 1] = lines[token.start[0] - 1][: token.start[1]] + "\n"
    for node in ast.walk(ast.parse(algorithm)):
        is_text = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
        if isinstance(node, ast.stmt) and (is_text or isinstance(node, ast.Import | ast.ImportFrom)):
            for number in range(node.lineno, (node.end_lineno or 0) + 1):
                lines[number - 1] = ""
    # Indentation is code, so only the space within lines goes.
    code = "".join(re.sub(r"(?<=\S)\s+", "", line) + "\n" for line in lines if line.strip())
    return hashlib.sha256(code.encode()).hexdigest()[:16]


def algorithm_of(script: Script) -> str | None:
    return fingerprint(source) if (source := source_of(script)) else None


def is_stock(script: Script) -> bool:
    return algorithm_of(script) in script.stock


def warn_of_another_algorithm(script: Script, folder: Path, record: dict[str, Any]) -> None:
    """A run.json from before fingerprints has none, and then the copy of the script in the folder tells."""
    copies = [
        text for path in sorted(folder.glob("*.py")) if MARK.search(text := "".join(linecache.getlines(str(path))))
    ]
    theirs = record.setdefault("algorithm", fingerprint(copies[0]) if copies else None)
    ours = algorithm_of(script)
    if theirs and ours and theirs != ours and not {theirs, ours} <= set(script.stock):
        warn(f"this script's algorithm differs from the one that began the run, of which {folder} holds a copy")
        record["resumed_with"] = list(dict.fromkeys([*record.get("resumed_with", []), ours]))
