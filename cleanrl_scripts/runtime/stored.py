"""What run.json, a model and a checkpoint say about their run, and reading it back."""

import json
from collections.abc import Collection, Mapping
from dataclasses import MISSING, fields, replace
from pathlib import Path
from typing import Any, Literal, get_type_hints

import numpy as np
import pydantic
import safetensors
from pydantic_core import to_jsonable_python

from .errors import BadInput, as_flag, explaining, warn
from .interface import Arrays, Flags, Script
from .source import algorithm_of, is_stock

FORMAT = 1  # of run.json, the model and the checkpoint
RECORD, CHECKPOINT = "run.json", "checkpoint.npz"
MODEL, BEST_MODEL = "model.safetensors", "best_model.safetensors"
RESUME_FLAGS = {"total_timesteps", "cuda", "checkpoint_seconds", "keep_checkpoint", "eval_frequency", "stop_at_return"}
RESUME_FLAGS |= {"bfloat16"}
# Flags that came after the first release, each with the value that stands for how runs without it were made.
LATER_FLAGS: dict[str, Any] = {
    "wrappers": [],
    "normalize_observations": False,
    "action_masks": False,
    "eval_frequency": 0,
    "stop_at_return": None,
    "init_from": None,
    **dict.fromkeys(["auto_fire", "compress_frames", "bfloat16"], False),
    **dict.fromkeys(["noisy", "double_q", "dueling"], True),
}
# A user's script may have a flag of such a name too. These values hold only for runs that have the flag beside them.
BESIDE = dict.fromkeys(["auto_fire", "compress_frames", "bfloat16"], "screen_size")
BESIDE |= dict.fromkeys(["noisy", "double_q", "dueling"], "noisy_std")
AS_MADE = LATER_FLAGS | {"torch_deterministic": True}  # which only the torch scripts had
RECORD_FIELDS = {"status": Literal["running", "finished", "interrupted", "failed"], "tags": list[str], "wandb_id": str}


def as_made(config: Mapping[str, Any]) -> dict[str, Any]:
    """The flags that a stored run is too old to have, with the values that it was made with."""
    lacking = {name: value for name, value in AS_MADE.items() if name not in config}
    return {name: value for name, value in lacking.items() if name not in BESIDE or BESIDE[name] in config}


def to_json(value: Any) -> Any:
    """Any flag's value as JSON's own types."""
    return to_jsonable_python(value, fallback=lambda odd: odd.tolist() if hasattr(odd, "tolist") else str(odd))


def config_of(args: Flags) -> dict[str, Any]:
    return {field.name: to_json(getattr(args, field.name)) for field in fields(args)} | {"resume": None}


def describe_space(space: Any) -> str:
    """Like repr, but complete, and the same in every version of Gymnasium and NumPy."""
    if hasattr(space, "spaces"):
        parts = space.spaces.items() if isinstance(space.spaces, dict) else enumerate(space.spaces)
        return f"{type(space).__name__}({', '.join(f'{key}: {describe_space(part)}' for key, part in parts)})"
    facts = [f"shape={space.shape}", f"dtype={space.dtype}"]
    for name in ("n", "nvec", "start", "low", "high", "max_length"):
        if values := np.ravel(getattr(space, name, [])).tolist():
            facts.append(f"{name}={values[0] if len(set(values)) == 1 else values}")
    return f"{type(space).__name__}({', '.join(facts)})"


def spaces_of(env: Any) -> tuple[Any, Any]:
    if hasattr(env, "single_observation_space"):
        return env.single_observation_space, env.single_action_space
    return env.observation_space, env.action_space


def describe_spaces(env: Any) -> str:
    observations, actions = spaces_of(env)
    actions = getattr(env, "own_action_space", actions)  # a vector of environments shows joint actions
    return f"observations {describe_space(observations)} and actions {describe_space(actions)}"


def make_header(script: Script, args: Flags, env: Any) -> dict[str, Any]:
    header = {"format": FORMAT, "script": script.name, "config": config_of(args), "spaces": describe_spaces(env)}
    return header | {"algorithm": algorithm_of(script)}


def read_field(stored: dict[str, Any], name: str, kind: Any) -> Any:
    """A stored value as its type. What has one meaning, like "1" or 128.0 for a count, is taken to have it."""
    if name not in stored:
        raise BadInput(f'it has no "{name}"')
    try:
        config = pydantic.ConfigDict(arbitrary_types_allowed=True)
        return pydantic.TypeAdapter(tuple[kind], config=config).validate_python([stored[name]])[0]
    except pydantic.ValidationError as error:
        raise BadInput(f'its "{name}" is {json.dumps(stored[name])[:60]}: {error.errors()[0]["msg"]}') from None


def default_flags(script: Script) -> dict[str, Any]:
    known = [field for field in fields(script["Args"]) if (field.default, field.default_factory) != (MISSING, MISSING)]
    return {field.name: field.default_factory() if field.default is MISSING else field.default for field in known}  # type: ignore[operator]


def stored_args(script: Script, stored: dict[str, Any], env: Any = None, given: Flags = None) -> Flags:
    """The flags in a file's header, which must be this script's and, if `env` is given, have its spaces.

    Flags that this script lacks are left out. A value of a type that JSON cannot carry must be in `given` again.
    """
    if read_field(stored, "format", int) > FORMAT:
        raise BadInput(f"it has format {stored['format']} and this script reads {FORMAT}; use a newer script")
    if read_field(stored, "script", str) != script.name:
        raise BadInput(f"it was written by {stored['script']}.py; use that script")
    config = read_field(stored, "config", dict)
    config = as_made(config) | config
    if "spaces" not in stored and "keep_checkpoint" not in config:
        raise BadInput("it was written by the short edition, which saves no model and no checkpoint")
    if env is not None and read_field(stored, "spaces", str) != describe_spaces(env):
        raise BadInput(f"it was trained for {stored['spaces']}, but the environment has {describe_spaces(env)}")
    flags, hints = default_flags(script) | dict(vars(given) if given else {}), get_type_hints(script["Args"])
    for name in (field.name for field in fields(script["Args"]) if field.init):
        if name not in config and name in flags and not is_stock(script):
            warn(f"the run was made without {as_flag(name)}, which is now {flags[name]}")
        elif name not in flags or name not in config or to_json(flags[name]) != config[name]:
            flags[name] = read_field(config, name, hints[name])
    return script["Args"](**{field.name: flags[field.name] for field in fields(script["Args"]) if field.init})


def model_path(path: str | Path) -> Path:
    path = Path(path).expanduser()
    return path / MODEL if path.is_dir() else path


def read_model(script: Script, path: str | Path, env: Any = None, given: Flags = None) -> tuple[Flags, Arrays]:
    path = model_path(path)
    problem = f"cannot use {path} as a model of {script.name}.py"
    with explaining(problem), safetensors.safe_open(path, "numpy") as file:
        stored = {key: json.loads(text) for key, text in file.metadata().items()}
        return stored_args(script, stored, env, given), {name: file.get_tensor(name) for name in file.offset_keys()}


def read_record(script: Script, folder: str, env: Any = None, given: Flags = None) -> tuple[Flags, dict[str, Any]]:
    with explaining(f"cannot use {folder} as a run folder of {script.name}.py: see its {RECORD}"):
        record = json.loads(Path(folder, RECORD).read_bytes())
        if not isinstance(record, dict):
            raise BadInput("it is not a JSON object")
        args = stored_args(script, record, env, given)
        return args, record | {name: read_field(record, name, kind) for name, kind in RECORD_FIELDS.items()}


def changed_flags(old: Mapping[str, Any], new: Mapping[str, Any]) -> set[str]:
    def comparable(value: Any) -> Any:
        return value if isinstance(value, set | frozenset) else to_json(value)

    return {name for name in new if name not in old or comparable(old[name]) != comparable(new[name])}


def check_resumable(old: Flags, new: Flags) -> None:
    if changed := changed_flags(vars(old), vars(new)) - RESUME_FLAGS - {"resume"}:
        flags = [" ".join(map(as_flag, sorted(names))) for names in (changed, RESUME_FLAGS & vars(new).keys())]
        raise BadInput("{} cannot change on a resume; only {} can".format(*flags))


def with_stored_flags(script: Script, args: Flags, given: Collection[str]) -> Flags:
    """For --eval and --resume: the stored run's flags, overridden by those that the user gave."""
    if args.eval is None and args.resume is None:
        return args
    if args.eval is not None and args.resume is not None:
        raise BadInput("--eval and --resume exclude each other; give one")
    settable = {field.name for field in fields(args) if field.init} - set(given)
    untyped = {name: value for name, value in default_flags(script).items() if name in settable}
    implied = replace(args, **untyped)  # Args may work some flags out from others, and those are no overrides
    names = changed_flags(vars(implied), vars(args)) | (vars(args).keys() - untyped.keys())
    overrides = {field.name: getattr(args, field.name) for field in fields(args) if field.init and field.name in names}
    if args.eval is not None:
        stored = read_model(script, args.eval, given=args)[0]
        if args.eval_episodes == 0:
            raise BadInput("--eval needs --eval-episodes of 1 or more")
        stored = replace(stored, capture_video=False, eval_episodes=stored.eval_episodes or args.eval_episodes)
        return replace(stored, **overrides)
    stored = read_record(script, args.resume, given=args)[0]
    args = replace(stored, **overrides)
    check_resumable(stored, args)
    return args
