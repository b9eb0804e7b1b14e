"""--track: logs to Weights & Biases. A failure there never ends a run, whose folder has the same data."""

import os
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from ..errors import explaining, warn
from ..flags.definitions import Flags
from ..storage.stored_flags import secret_flags

PATIENCE_S = 10  # how long a stopped run waits for W&B, whose service may have been stopped with it


def tags_of(args: Flags) -> list[str]:
    tags = (tag.strip() for tag in (*args.tags, *os.environ.get("WANDB_TAGS", "").split(",")))
    return list(dict.fromkeys(filter(None, tags)))


def start_wandb(args: Flags, start: Path, **identity: Any) -> Any:
    if tags := [tag for tag in os.environ.pop("WANDB_TAGS", "").split(",") if tag.strip()]:
        os.environ["WANDB_TAGS"] = ",".join(tags)  # W&B reads it too, and rejects an empty tag
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")  # its own crash reports, which go to another host
    with explaining("--track needs `pip install wandb`, valid tags, and `wandb login` or WANDB_MODE=offline"):
        import wandb

        where = {"project": args.wandb_project_name, "entity": args.wandb_entity}
        where["dir"] = start / os.environ.get("WANDB_DIR", "")
        if not secret_flags(args):
            return wandb.init(**where, **identity)
        # W&B stores the command line, the output and the changes in the repository.
        private = wandb.Settings(x_disable_meta=True, console="off", disable_git=True, save_code=False)
        command, sys.argv = sys.argv, sys.argv[:1]
        try:
            return wandb.init(**where, **identity, settings=private)
        finally:
            sys.argv = command


class WandbLogger:
    """It does nothing until it is started."""

    def __init__(self) -> None:
        self.wandb: Any = None
        self.failing = False

    @contextmanager
    def surviving(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not self.failing:
                warn(f"cannot log to W&B ({type(error).__name__}: {error}); training goes on")
            self.failing = True

    def start(self, args: Flags, start: Path, record: dict[str, Any], stack: ExitStack) -> None:
        """`record` is read again at the end, for the status and the runtime."""
        self.wandb = start_wandb(args, start, id=record["wandb_id"], resume="allow", tags=record["tags"])
        stack.callback(self.finish, record)
        with explaining("W&B refuses the run's settings"):
            self.wandb.config.update(record["config"], allow_val_change=True)
            self.wandb.define_metric("*", step_metric="global_step")

    def start_for_evaluation(self, args: Flags, start: Path, name: str, stack: ExitStack) -> None:
        """A run of its own, with no settings, so that no report takes it for a training run."""
        self.wandb = start_wandb(args, start, name=name, job_type="evaluation")
        stack.callback(self.wandb.finish)

    def name_after(self, folder: Path) -> None:
        if self.wandb:
            with self.surviving():
                self.wandb.name = folder.name

    def log(self, step: int, values: dict[str, Any]) -> None:
        if self.wandb and not self.failing:
            with self.surviving():
                self.wandb.log(values | {"global_step": step})

    def log_videos(self, step: int, paths: Sequence[Path]) -> None:
        if self.wandb and paths:
            import wandb

            with self.surviving():
                self.log(step, {"videos": [wandb.Video(str(path), path.stem, format="mp4") for path in paths]})

    def finish(self, record: dict[str, Any]) -> None:
        finished = record.get("status") == "finished"

        def finish() -> None:
            with self.surviving():
                self.wandb.summary["runtime_s"] = record.get("runtime_s", 0.0)  # W&B's own clock includes evaluation
                self.wandb.finish(int(not finished))

        thread = threading.Thread(target=finish, daemon=True)
        thread.start()
        thread.join(None if finished and not self.failing else PATIENCE_S)
