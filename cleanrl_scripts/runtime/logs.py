"""TensorBoard events, Weights & Biases and the progress bar. None of them can end a run by failing."""

import os
import sys
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from io import StringIO
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.summary.writer.record_writer import RecordWriter
from tqdm import tqdm

from .errors import explaining, say, warn
from .interface import Flags

LOG_PERIOD = 1_000  # steps between logs of the losses
WANDB_PATIENCE_S = 10  # how long a stopped run waits for W&B, whose service may have been stopped with it


def scalars_event(step: int, values: dict[str, float]) -> Event:
    summary = {"value": [{"tag": tag, "simple_value": value} for tag, value in values.items()]}
    return Event(wall_time=time.time(), step=step, summary=summary)


class Logs:
    def __init__(self, stack: ExitStack) -> None:
        self.stack, self.failing = stack, set[str]()
        self.wandb: Any = None

    @contextmanager
    def surviving(self, logger: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if logger not in self.failing:
                warn(f"cannot log to {logger} ({type(error).__name__}: {error}); training goes on")
            self.failing.add(logger)

    def start_wandb(self, args: Flags, record: dict[str, Any]) -> None:
        """`record` is read again at the end, for the status and the runtime."""
        if tags := [tag for tag in os.environ.pop("WANDB_TAGS", "").split(",") if tag.strip()]:
            os.environ["WANDB_TAGS"] = ",".join(tags)  # W&B reads it too, and rejects an empty tag
        with explaining("--track needs `pip install wandb`, valid tags, and `wandb login` or WANDB_MODE=offline"):
            import wandb

            identity = {"id": record["wandb_id"], "resume": "allow", "tags": record["tags"]}
            self.wandb = wandb.init(project=args.wandb_project_name, entity=args.wandb_entity, **identity)
            self.stack.callback(self.finish_wandb, record)
            self.wandb.config.update(record["config"], allow_val_change=True)
            self.wandb.define_metric("*", step_metric="global_step")

    def finish_wandb(self, record: dict[str, Any]) -> None:
        finished = record.get("status") == "finished"

        def finish() -> None:
            with self.surviving("W&B"):
                self.wandb.summary["runtime_s"] = record.get("runtime_s", 0.0)  # W&B's own clock includes evaluation
                self.wandb.finish(int(not finished))

        thread = threading.Thread(target=finish, daemon=True)
        thread.start()
        thread.join(None if finished and "W&B" not in self.failing else WANDB_PATIENCE_S)

    def open(self, folder: Path, first_step: int) -> None:
        self.path = folder / f"events.out.tfevents.{time.time():.6f}"
        self.events = RecordWriter(self.stack.enter_context(self.path.open("wb", buffering=0)))  # a kill loses nothing
        self.write(Event(wall_time=time.time(), file_version="brain.Event:2"))
        # Readers drop what earlier files hold from this step on.
        self.write(Event(wall_time=time.time(), step=first_step, session_log={"status": "START"}))
        if self.wandb:
            with self.surviving("W&B"):
                self.wandb.name = folder.name

    def write(self, event: Event) -> None:
        if "TensorBoard" not in self.failing:  # readers stop at a torn record
            with self.surviving("TensorBoard"):
                self.events.write(event.SerializeToString())

    def log(self, step: int, values: dict[str, float]) -> None:
        self.write(scalars_event(step, values))
        if self.wandb and "W&B" not in self.failing:
            with self.surviving("W&B"):
                self.wandb.log(values | {"global_step": step})


class Progress:
    """A bar on a terminal, and elsewhere a line every 30 seconds."""

    def __init__(self, total: int, initial: int) -> None:
        line = "step {n_fmt}/{total_fmt}, {rate_noinv_fmt}, {remaining} left{postfix}"
        self.on_terminal = sys.stderr.isatty()
        output: Any = {} if self.on_terminal else {"file": StringIO(), "mininterval": 30, "bar_format": line}
        self.bar = tqdm(total=total, initial=initial, unit="step", miniters=1, **output)
        self.returns: deque[float] = deque(maxlen=100)
        self.notes: dict[str, float] = {}

    def show(self, name: str, value: float) -> None:
        self.notes[name] = value
        self.bar.set_postfix_str(", ".join(f"{key} {note:.1f}" for key, note in self.notes.items()), refresh=False)

    def add_episode(self, episode_return: float) -> None:
        self.returns.append(episode_return)
        self.show("return", sum(self.returns) / len(self.returns))

    def move_to(self, step: int) -> None:
        try:
            if self.bar.update(step - self.bar.n) and not self.on_terminal:
                say(self.bar)
        except OSError:
            self.bar.disable = True

    def close(self) -> None:
        with suppress(OSError):
            self.bar.close()
