"""Puts a full script together: header, algorithm, marked line, runtime modules, and the lines that join them."""

import ast
import itertools
import json
import re
import sys
import textwrap
import tomllib
from pathlib import Path

from ..runtime.source import MARK, fingerprint
from . import catalog
from .fitness import check_fitness, flags_of, takes_pixels, uses_jax
from .reading import Import, Source, Unfit, imports_in

PACKAGE = Path(__file__).parent.parent
BANNER = "# Built by `python -m cleanrl_scripts.bundle`"
FULL_MARK = (
    "# ======== The algorithm ends here. Below: the runtime, which checks, logs, saves, resumes and evaluates. ========"
)
METADATA = re.compile(r"^# /// script\n(.*?)^# ///\n", re.MULTILINE | re.DOTALL)
DEPENDENCIES = ["filelock>=3.13", "imageio[ffmpeg]>=2.34", "numpy>=2", "psutil>=5.9", "pydantic>=2.11"]
DEPENDENCIES += ["safetensors>=0.8", "tensorboard", "tqdm>=4.66", "tyro>=1", "wandb>=0.22.1"]
DEPENDENCIES += ["gymnasium[classic-control]>=1.4"]  # for videos
REPLACED = {"Args", "make_env", "make_envs"}  # the algorithm's names that the joining lines wrap

JOIN = '''\
"""The algorithm and the runtime, joined."""

from collections.abc import Callable, Collection
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import gymnasium as gym

from .commands import run_script
from .environments import EnvMaker, actions_taken_by
from .flags import GoalFlags, RunFlags, ServiceFlags, WrapperFlags, parse_command_line, with_flags
from .interface import Script
from .policies import read_policy
from .workers import vectorize
{imports}

__all__ = ["Args", "load_policy", "main", "make_envs"]
Args = with_flags(Args, {groups})
RANGES = {ranges}
SCRIPT_FOR = {alternatives}
STOCK = {stock}
runtime = Script(globals(), {framework}(), {view}(), RANGES, STOCK, [{watchers}]{packer})
make_checked_env = EnvMaker(make_env, runtime.view, actions_taken_by(Agent), SCRIPT_FOR)
make_joined_envs = make_envs


def make_env(args: Args, render: bool = False) -> Any:
    """The algorithm's `make_env`, checked."""
    return make_checked_env(args, render)


def make_envs(args: Args) -> Any:
    """The algorithm's `make_envs`, with --async-envs."""
    with runtime.view.making_envs(runtime, args):
        return make_joined_envs(args, partial(vectorize, args, make_checked_env.actions is gym.spaces.Discrete))


def make_eval_env(args: Args) -> Any:
    """The one environment on which a policy is evaluated."""
    return runtime.view.make_eval_env(runtime, args)


def load_policy(path: str | Path, env: Any) -> Callable:
    """The policy in a model file or run folder, as `action = policy(observation)`. Only `env`'s spaces are read."""
    return read_policy(runtime, path, env)


def main(args: Args, given: Collection[str] = ()) -> Path:
    """Train, resume or evaluate, and return the run's folder. Bad input exits with 2, and a failed run with 1.

    With `resume` or `eval`, a field left at its default takes the stored run's value, unless `given` names it.
    """
    return run_script(runtime, args, given)


if __name__ == "__main__" and "__file__" in globals():  # a notebook has no file: there, call main(Args(...))
    main(*parse_command_line(Args))
'''


def script_name(algorithm: Source) -> str:
    match = re.search(r"""^SCRIPT\b[^=\n]*= *["'](\w+)["']""", algorithm.text, re.MULTILINE)
    return match[1] if match else ""


def stock_fingerprints(algorithm: Source) -> list[str]:
    """Those of our script of the same name, even for an edited copy: the runtime compares them with its own."""
    name = script_name(algorithm)
    ours = PACKAGE / "short" / f"{name}.py"
    return [fingerprint(ours.read_text(encoding="utf-8")), *catalog.RELEASED.get(name, [])] if ours.exists() else []


def joining_lines(algorithm: Source) -> Source:
    def table(rows: list[str]) -> str:
        return "{\n" + "".join(f"    {row},\n" for row in rows) + "}"

    flags, jax = flags_of(algorithm), uses_jax(algorithm)
    framework, view = "Jax" if jax else "Torch", "Pixels" if takes_pixels(algorithm) else "Vectors"
    imports = [f"from .on_{framework.lower()} import {framework}", f"from .{view.lower()} import {view}"]
    has_support = {"v_min", "v_max", "gamma"} <= flags.keys()
    imports += ["from .support import SupportWatch"] * has_support
    has_frames = view == "Pixels" and "ReplayBuffer" in algorithm.defined
    imports += ["from .packing import PackingFlags, packed_buffer"] * has_frames
    ranges = {name: catalog.RANGES[kind][name] for name, kind in flags.items() if name in catalog.RANGES.get(kind, {})}
    scripts = catalog.alternatives(script_name(algorithm), jax)
    groups = ["ServiceFlags", "RunFlags", "JaxFlags"] if jax else ["ServiceFlags", "TorchFlags", "RunFlags"]
    groups += ["WrapperFlags", "GoalFlags", *["VectorsFlags"] * (view == "Vectors"), *["PackingFlags"] * has_frames]
    parts = {
        "imports": "\n".join(imports),
        "groups": ", ".join(groups),
        "ranges": table([f'"{name}": {kind}' for name, kind in ranges.items()]),
        "alternatives": table([f'("{seen}", "{actions}"): "{name}"' for (seen, actions), name in scripts.items()]),
        "stock": json.dumps(stock_fingerprints(algorithm)),
        "watchers": "SupportWatch" * has_support,
        "packer": ", packed_buffer" * has_frames,
    }
    return Source(JOIN.format(framework=framework, view=view, **parts))


def modules_for(source: Source, found: dict[str, Source]) -> dict[str, Source]:
    """The runtime modules that `source` needs, each after those that it needs itself."""
    for name in dict.fromkeys(item.module[1:] for item in source.imports if item.module.startswith(".")):
        if name not in found:
            module = Source((PACKAGE / "runtime" / f"{name}.py").read_text(encoding="utf-8"))
            modules_for(module, found)
            found[name] = module
    return found


def section(name: str, module: Source) -> str:
    """A module without its imports, under its docstring as a comment."""
    head: list[ast.stmt] = [module.tree.body[0], *(node for node in module.tree.body if any(imports_in(node)))]
    title = f"---- {name}: {ast.get_docstring(module.tree)}"
    comment = "\n".join(f"# {line}".rstrip() for part in title.split("\n") for line in textwrap.wrap(part, 118) or [""])
    body = module.without(head).strip("\n")
    return comment + ("\n\n\n" if body.startswith(("def ", "class ", "@")) else "\n\n") + body


def import_lines(imports: set[Import]) -> str:
    """The standard library first; in each group, plain imports before `from` ones."""

    def place(item: Import) -> tuple[bool, bool, str]:
        return item.module.partition(".")[0] not in sys.stdlib_module_names, bool(item.name), item.module

    lines: dict[bool, list[str]] = {False: [], True: []}
    for (third_party, is_from, module), group in itertools.groupby(sorted(sorted(imports), key=place), place):
        names = [(item.name or module) + (f" as {item.alias}" if item.alias else "") for item in group]
        lines[third_party] += (
            [f"from {module} import {', '.join(names)}"] if is_from else [f"import {n}" for n in names]
        )
    return "\n\n".join("\n".join(group) for group in lines.values() if group)


def check_names(algorithm: Source, tail: Source, runtime: list[Source]) -> None:
    """A file has one namespace, so the algorithm may neither hide a runtime's name nor need one of its tail."""
    ours = {name: "defined" for module in runtime for name in module.defined - REPLACED}
    ours |= {item.bound: item.meaning for module in runtime for item in module.imports if item.module[0] != "."}
    theirs = {item.bound: item.meaning for item in algorithm.imports} | dict.fromkeys(algorithm.defined, "theirs")
    builtins = {name for module in runtime for name in module.used} & set(dir(sys.modules["builtins"])) - {"__name__"}
    if clashes := sorted({name for name in ours if theirs.get(name, ours[name]) != ours[name]} | builtins & {*theirs}):
        raise Unfit(f"the runtime has its own {', '.join(clashes)}; rename yours, or import it under another name")
    if stranded := sorted(algorithm.used & {*tail.defined, *(item.bound for item in tail.imports)} - {*theirs, "Run"}):
        raise Unfit(f"the algorithm uses {', '.join(stranded)} from below the marked line; move it above")


def header(text: str, origin: str, needs_lz4: bool) -> str:
    """`text`, with the runtime's packages added to its inline metadata, and a line on where it comes from."""
    match = METADATA.search(text)
    try:
        metadata = tomllib.loads(re.sub(r"^# ?", "", match[1], flags=re.MULTILINE)) if match else {}
    except tomllib.TOMLDecodeError as error:
        raise Unfit(f"its inline metadata is not TOML: {error}") from None
    banner = f"{BANNER} from {origin if origin.isprintable() else ascii(origin)}.\n"
    banner += "# In a repository, edit that file and build again. A copy of your own can be edited as it is.\n"
    if match is None:
        return banner + text
    packages = dict.fromkeys([*metadata.get("dependencies", []), *DEPENDENCIES, *["lz4>=4.3"] * needs_lz4])
    listing = "# dependencies = [\n" + "".join(f"#   {json.dumps(package)},\n" for package in packages) + "# ]\n"
    block = re.sub(r"^# dependencies = \[.*?\] *\n", lambda _: listing, match[0], count=1, flags=re.M | re.DOTALL)
    return text[: match.start()] + block + banner + text[match.end() :]


def build(text: str, origin: str) -> str:
    """The full edition of the short script `text`, which came from the file `origin`."""
    ast.parse(text, origin)
    if BANNER in text:
        raise Unfit("it is a built script already; bundle its short edition")
    if len(parts := MARK.split(text)) != 2:
        raise Unfit("it needs one line that begins `# ======== The algorithm ends here`, between algorithm and logs")
    algorithm, tail = Source(parts[0]), Source(parts[1])
    check_fitness(algorithm)
    join = joining_lines(algorithm)
    modules = modules_for(join, {}) | {"main": join}
    check_names(algorithm, tail, list(modules.values()))

    # An import that only the dropped tail used goes with it. One that nothing uses is there for its effect.
    idle = tail.used - algorithm.used
    dropped = [node for node in algorithm.tree.body if (names := {i.bound for i in imports_in(node)}) and names <= idle]
    top = Source(algorithm.without(dropped))
    imports = {item for module in modules.values() for item in module.imports if item.bound in module.used}
    imports = {item for item in imports if not item.module.startswith(".")} - set(top.imports)
    sections = [section(name, module) for name, module in modules.items()]
    start = header(top.text, origin, needs_lz4="packing" in modules).rstrip()
    return "\n\n\n".join([start, f"{FULL_MARK}\n\n{import_lines(imports)}", *sections]) + "\n"
