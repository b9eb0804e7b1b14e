"""Keep the definitions that the scripts repeat equal.

    python tools/sync_scripts.py                    list the definitions that have drifted apart
    python tools/sync_scripts.py dqn.py             copy all that dqn.py shares to the rest of each group
    python tools/sync_scripts.py dqn.py Run main    copy only these

Only the eight scripts in SCRIPTS are read or written, so a copy of your own beside them is safe.
"""

import argparse
import ast
import sys
from pathlib import Path
from typing import NamedTuple

FOLDER = Path(__file__).resolve().parent.parent / "cleanrl_scripts"


class Traits(NamedTuple):
    algorithm: str
    framework: str
    observations: str
    actions: str


SCRIPTS = {
    "dqn.py": Traits("dqn", "torch", "flat", "discrete"),
    "dqn_jax.py": Traits("dqn", "jax", "flat", "discrete"),
    "dqn_atari.py": Traits("dqn", "torch", "pixel", "discrete"),
    "dqn_atari_jax.py": Traits("dqn", "jax", "pixel", "discrete"),
    "rainbow.py": Traits("rainbow", "torch", "flat", "discrete"),
    "rainbow_atari.py": Traits("rainbow", "torch", "pixel", "discrete"),
    "sac_continuous.py": Traits("sac", "torch", "flat", "box"),
    "sac_continuous_jax.py": Traits("sac", "jax", "flat", "box"),
}

# The traits by which a definition may differ. One that is not listed is the same in every script that has it.
VARIES_BY = {
    "framework": "set_up_framework tune_for_cpu policy_weights load_weights agent_arrays restore_agent greedy_actions "
    "td_target td_loss QNetwork Actor Critics make_actor squashed_gaussian critic_loss actor_loss alpha_loss descend",
    "observations": "make_envs make_env make_eval_env spaces_of init_params NoisyLinear RainbowNetwork",
    "actions": "to_env_actions explore",
    "algorithm": "State mlp",
    "framework observations": "LIBRARIES",
    "observations actions": "check_spaces",
    "algorithm observations": "Batch ReplayBuffer train check_flags",
    "algorithm framework": "Agent",
    "algorithm framework observations": "SCRIPT PIXEL_ADVICE Args make_network make_policy",
}
ALONE = {("dqn_jax.py", "Agent")}  # it packs its batches, which does not suit images


def group(script: str, name: str) -> list[str]:
    """The other scripts in which `name`, if they define it, must read as it does in `script`."""
    traits = next((key.split() for key, names in VARIES_BY.items() if name in names.split()), [])
    if (script, name) in ALONE:
        return []
    return [
        other
        for other in SCRIPTS
        if other != script
        and (other, name) not in ALONE
        and all(getattr(SCRIPTS[other], trait) == getattr(SCRIPTS[script], trait) for trait in traits)
    ]


def definitions(path: Path) -> dict[str, str]:
    """The text of each top-level function, class and assignment, by name."""
    source = path.read_text(encoding="utf-8")
    lines, found = source.splitlines(keepends=True), {}
    for node in ast.parse(source, path).body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            name, first = node.name, min(part.lineno for part in [node, *node.decorator_list])
        elif isinstance(node, ast.Assign):
            name, first = next(part.id for part in ast.walk(node) if isinstance(part, ast.Name)), node.lineno
        else:
            continue
        found[name] = "".join(lines[first - 1 : node.end_lineno])
    return found


def drift(folder: Path = FOLDER) -> list[tuple[str, str, str]]:
    """(name, script, other) for each pair of definitions that should be equal and are not, in both orders."""
    texts = {script: definitions(folder / script) for script in SCRIPTS}
    return [
        (name, script, other)
        for script in SCRIPTS
        for name, text in texts[script].items()
        for other in group(script, name)
        if texts[other].get(name, text) != text
    ]


def copy_from(script: str, names: list[str], folder: Path = FOLDER) -> None:
    """Copy the named definitions of `script`, or all of them, over those that differ in their groups."""
    texts = definitions(folder / script)
    if unknown := set(names) - texts.keys():
        raise ValueError(f"{script} does not define {', '.join(sorted(unknown))}")
    for name, source, other in drift(folder):
        if source == script and (name in names or not names):
            path = folder / other
            old, new = "\n" + definitions(path)[name], "\n" + texts[name]
            path.write_text(path.read_text(encoding="utf-8").replace(old, new, 1), encoding="utf-8")
            print(f"{other}: updated {name}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("script", nargs="?", type=lambda text: Path(text).name, choices=SCRIPTS)
    parser.add_argument("names", nargs="*")
    args = parser.parse_args()
    try:
        if args.script:
            copy_from(args.script, args.names)
        differences = [row for row in drift() if row[1] < row[2]]
    except (ValueError, SyntaxError) as error:
        parser.error(str(error))
    for name, script, other in differences:
        print(f"{name} differs between {script} and {other}")
    sys.exit(bool(differences))


if __name__ == "__main__":
    main()
