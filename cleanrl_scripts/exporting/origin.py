"""Which of our scripts a model belongs to, and whether an edit may have changed how its policy acts.

The graph is written from the weights, for our own networks. A script's copy is only parsed, never run.
"""

import ast
import importlib
import json
import re
from pathlib import Path
from typing import Any

import safetensors

from ..runtime.errors import BadInput, explaining, warn
from ..runtime.source import MARK, fingerprint

SHORT = Path(__file__).parent.parent / "short"
# The `acting_fingerprint` of each script whose policy `networks` and `policy` rebuild.
WRITTEN_FOR = {
    "dqn": "55fab6ef547bd008",
    "dqn_atari": "a97598e792064bf9",
    "dqn_atari_jax": "49b6b138279cabda",
    "dqn_jax": "014a79f2473dc24b",
    "pqn": "9cede8e1afac5ae8",
    "pqn_atari": "3cc4d7676c8e97a9",
    "rainbow": "6a27d75a7e231a56",
    "rainbow_atari": "e18ed53677d88d92",
    "sac_continuous": "64ef5b978744d090",
    "sac_continuous_jax": "5ca88981d5a32c95",
    "td3_continuous": "99c364340a193f4e",
}
# What only learning uses. An edit anywhere else may change the policy.
LEARNING = re.compile(
    r"Args|Batch|ReplayBuffer|Rollout|SumTree|\w+_loss|td_target|project|n_step_return|q_lambda_returns|values_of"
    r"|descend|\w+_at|explore|learn|train|Agent\.(update|update_actor|sync_target)"
)


def definitions(source: str) -> dict[str, str]:
    """The code above the marked line by name, without imports and docstrings, and with the agent's methods apart."""
    tree, found = ast.parse(MARK.split(source)[0]), dict[str, str]()
    for node in ast.walk(tree):
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef) and ast.get_docstring(node):
            del node.body[0]
    for top in tree.body:
        is_agent = isinstance(top, ast.ClassDef) and top.name == "Agent" and not top.bases
        for part in top.body if isinstance(top, ast.ClassDef) and is_agent else [top]:
            if not isinstance(part, ast.Import | ast.ImportFrom):
                name = "Agent." * is_agent + getattr(part, "name", ast.unparse(part)[:40])
                found[name] = found.get(name, "") + ast.dump(part)
    return found


def acting_fingerprint(source: str) -> str:
    """Of the functions and classes that decide how a script's policy acts."""
    lines = source.splitlines(keepends=True)
    for top in ast.parse(MARK.split(source)[0]).body:
        parts: list[tuple[str, Any]] = [(owner := getattr(top, "name", ""), top)]
        parts += [(f"{owner}.{getattr(part, 'name', '')}", part) for part in getattr(top, "body", [])]
        for name, node in parts:
            if LEARNING.fullmatch(name):
                first = min(each.lineno for each in (node, *node.decorator_list)) - 1
                lines[first : node.end_lineno] = [""] * (node.end_lineno - first)
    return fingerprint("".join(lines))


def check_unedited(script: Any, header: dict[str, Any], folder: Path) -> None:
    short = (SHORT / f"{script.SCRIPT}.py").read_text("utf-8")
    if acting_fingerprint(short) != WRITTEN_FOR[script.SCRIPT]:
        raise BadInput(f"{SHORT / script.SCRIPT}.py has been edited in how it acts, and the export knows only ours")
    copies = [text for path in sorted(folder.glob("*.py")) if MARK.search(text := path.read_text("utf-8", "replace"))]
    with explaining(f"cannot read the script in {folder}"):
        known = {fingerprint(text): text for text in copies}
    algorithm = header.get("algorithm") or next(iter(known), None)
    if algorithm is None:
        warn(f"nothing says which code trained this model, so it is taken to be our {script.SCRIPT}.py")
    elif algorithm not in script.STOCK:
        if algorithm not in known:
            raise BadInput(f"an edited script trained this model, and {folder} holds no copy of it")
        ours, theirs = definitions(short), definitions(known[algorithm])
        names = {name for name in ours | theirs if ours.get(name) != theirs.get(name) and not LEARNING.fullmatch(name)}
        helpers = {name for name in names - ours.keys() if name.isidentifier() and name != "to_env_actions"}
        if edits := sorted(names - helpers):  # a new helper acts only through an edit that calls it
            raise BadInput(
                f"its script differs from ours in {', '.join(edits)}, so the export might not act as it does"
            )


def script_of(model: Path) -> Any:
    with explaining(f"cannot use {model} as a model"), safetensors.safe_open(model, "numpy") as file:
        header = {key: json.loads(text) for key, text in file.metadata().items()}
        name = str(header["script"])
    if name not in {path.stem for path in SHORT.glob("[a-z]*.py")}:
        raise BadInput(f"{model} was written by {name}.py, and only the networks of our own scripts can be exported")
    try:
        script = importlib.import_module(f"cleanrl_scripts.{name}")
    except ModuleNotFoundError as error:
        extra = "jax" if name.endswith("_jax") else "torch"
        raise BadInput(f'checking the export needs {error.name}: pip install "cleanrl-scripts[{extra}]"') from error
    check_unedited(script, header, model.parent)
    return script
