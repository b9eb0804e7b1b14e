"""One run of a sweep, and the record from which a later sweep knows how far it got."""

import re
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..common.layout import CHECKPOINT_FILE, OUTPUT_FILE, SWEEP_FOLDER, read_json, write_json
from ..common.settings import typed
from .command import Command, digest

Point = tuple[tuple[str, str], ...]  # flags that a grid or a search has set, each with its value


@dataclass(frozen=True)
class Job:
    command: Command
    script_digest: str  # of the script's text when the sweep began
    env_id: str
    seed: int
    runs_dir: Path
    tags: list[str]
    auto_tags: list[str]  # These change with every commit, and do not make it another job.
    commit: str
    point: Point = ()

    @property
    def name(self) -> str:
        values = f" ({', '.join(map('='.join, self.point))})" if self.point else ""
        return f"{self.config['exp_name']}{values} on {self.env_id}, seed {self.seed}"

    @property
    def config(self) -> dict[str, Any]:
        exp_name = (self.command.values("--exp-name") or [self.command.script.stem])[0]
        settings = {flag.replace("-", "_"): typed(value) for flag, value in self.point}
        return settings | {"env_id": self.env_id, "exp_name": exp_name, "seed": self.seed}

    @property
    def script_has_changed(self) -> bool:
        return digest(self.command.script.read_bytes()) != self.script_digest

    @property
    def all_tags(self) -> list[str]:
        return list(dict.fromkeys(self.command.values("--tags") + self.tags + self.auto_tags))

    def path(self, extension: str) -> Path:
        """A file of this job's. Its name changes with the script's text, the command and the tags."""
        key = digest(self.script_digest, self.command.start, self.command.flags, self.env_id, sorted(self.tags))
        return (
            self.runs_dir
            / SWEEP_FOLDER
            / f"{re.sub(r'[^A-Za-z0-9-]', '_', self.env_id)}__{self.seed}__{key}.{extension}"
        )

    @property
    def record(self) -> dict[str, Any]:
        return read_json(self.path("json"))

    def note(self, **entries: Any) -> None:
        self.path("json").parent.mkdir(parents=True, exist_ok=True)
        write_json(self.path("json"), self.record | entries)

    def plan(self) -> None:
        """Lets reports know that this run is expected."""
        if not self.folder and self.record.get("status") != "running":
            self.note(config=self.config, tags=self.all_tags, planned=time.time(), status="not started", run=None)

    @property
    def folder(self) -> Path | None:
        """The run's folder, once it has one and unless somebody has deleted it."""
        name = self.record.get("run")
        return self.runs_dir / name if name and (self.runs_dir / name).is_dir() else None

    @property
    def stored(self) -> dict[str, Any]:
        """The run's own run.json."""
        return read_json(folder / "run.json") if (folder := self.folder) else {}

    @property
    def run_status(self) -> str | None:
        return status if isinstance(status := self.stored.get("status"), str) else None

    @property
    def resumable(self) -> bool:
        """A short script writes a run.json too, but has no --resume among its flags."""
        if not (self.run_status and (folder := self.folder)):
            return False
        config = self.stored.get("config")
        return not isinstance(config, dict) or "resume" in config or (folder / CHECKPOINT_FILE).exists()

    @property
    def finished(self) -> bool:
        """The run's own word counts first, since it may have been resumed by hand."""
        if status := self.run_status:
            return status == "finished"
        if folder := self.folder:
            return self.record.get("status") == "finished" and not (folder / "run.json").exists()
        return self.record.get("status") == "finished" and not self.record.get("run")

    @property
    def log(self) -> Path:
        """Output goes beside the record until there is a run folder to move it to."""
        return folder / OUTPUT_FILE if (folder := self.folder) and not self.path("log").exists() else self.path("log")

    @property
    def last_line(self) -> str:
        text = self.log.read_text(encoding="utf-8", errors="replace") if self.log.exists() else ""
        return text.strip().rpartition("\n")[2]

    def argv(self) -> list[str]:
        if self.resumable:
            return [*self.command.start, "--resume", str(self.folder)]
        # CleanRL's scripts have no --runs-dir, so it is left out where it changes nothing.
        implied = self.command.values("--runs-dir") or self.runs_dir == Path("runs").absolute()
        where = [] if implied else ["--runs-dir", str(self.runs_dir)]
        return [*self.command.start, *self.command.flags, *where, "--env-id", self.env_id, "--seed", str(self.seed)]

    @property
    def outcome(self) -> str:
        status = self.record.get("status", "not started")
        return "finished" if self.finished else {"running": "killed", "finished": "its run is gone"}.get(status, status)
