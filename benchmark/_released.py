"""Keeps the import paths of version 0.1 working, from when every module lay at the top of this package."""

import sys
from collections.abc import Callable
from importlib import import_module
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

# Each released module, with the modules that now hold its names. A command has kept its file and its `main`.
MOVED = {
    "aggregate": ["stats.aggregate"],
    "atari": ["common.atari"],
    "attempt": ["launch.attempt"],
    "cli": ["common.cli"],
    "command": ["launch.command"],
    "compare": ["reports.compare"],
    "differences": ["stats.differences"],
    "emulator": ["timing.emulator"],
    "events": ["reading.events"],
    "export": ["reports.export"],
    "export_cache": ["reports.export_cache"],
    "figures": ["reports.figures"],
    "filters": ["reading.filters"],
    "folders": ["reading.folders"],
    "git": ["common.git"],
    "groups": ["reading.groups"],
    "intervals": ["stats.intervals"],
    "jobs": ["launch.jobs"],
    "layout": ["common.layout"],
    "machine": ["common.machine"],
    "memory": ["timing.memory"],
    "options": ["reports.options"],
    "peers": ["baselines.peers"],
    "planted": ["recipes.planted"],
    "report": ["reports.report"],
    "rlops": ["reports.rlops"],
    "runs": ["reading.runs"],
    "sb3": ["baselines.sb3"],
    "scale": ["timing.scale"],
    "scaling": ["timing.scaling"],
    "simulate": ["stats.simulate"],
    "slow_env": ["timing.slow_env"],
    "slurm": ["launch.slurm"],
    "speed": ["timing.speed"],
    "summaries": ["reports.summaries"],
    "sweep": ["launch.sweep"],
    "syncs": ["timing.syncs"],
    "synthetic": ["reading.synthetic"],
    "tables": ["common.tables"],
    "tolerance": ["stats.tolerance"],
    "tracked": ["reading.tracked"],
    "trainee": ["timing.trainee"],
    "turns": ["timing.turns"],
    "verdicts": ["stats.verdicts"],
    "workers": ["launch.workers"],
}


def names_of(released: str) -> Callable[[str], Any]:
    """The `__getattr__` of a released module whose names now lie elsewhere."""

    def find(name: str) -> Any:
        if not name.startswith("__"):
            for home in MOVED[released]:
                if hasattr(module := import_module(f"{__package__}.{home}"), name):
                    return getattr(module, name)
        raise AttributeError(f"module '{__package__}.{released}' has no attribute {name!r}")

    return find


class Finder:
    """Python asks this for a module that has no file. One that moved whole is the same object under both names."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        package, _, released = name.rpartition(".")
        if package != __package__ or released not in MOVED:
            return None
        origin = Path(__file__).parent.joinpath(*MOVED[released][0].split(".")).with_suffix(".py")
        return ModuleSpec(name, self, origin=str(origin))  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        released = module.__name__.rpartition(".")[2]
        if len(MOVED[released]) == 1:
            sys.modules[module.__name__] = import_module(f"{__package__}.{MOVED[released][0]}")
        else:
            vars(module)["__getattr__"] = names_of(released)

    def get_code(self, name: str) -> CodeType:
        """What `python -m` runs."""
        home = f"{__package__}.{MOVED[name.rpartition('.')[2]][0]}"
        return compile(f"import runpy; runpy.run_module({home!r}, run_name='__main__', alter_sys=True)", name, "exec")
