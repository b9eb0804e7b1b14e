"""Writes a run's TensorBoard events. What a full disk refuses is kept, and a checkpoint carries it on."""

import shutil
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import google_crc32c
import numpy as np
import psutil
from tensorboard.compat.proto.event_pb2 import Event

from ..storage.formats import EVENTS

Row = tuple[int, dict[str, float]]  # a step, and values by their tags


def checksum(data: bytes) -> bytes:
    """The masked CRC-32C of a TFRecord. TensorBoard's own writer sums each byte in Python, which is too slow."""
    crc = google_crc32c.value(data)
    masked = (crc >> 15 | crc << 17) + 0xA282EAD8
    return (masked % 2**32).to_bytes(4, "little")


def encode(event: Event) -> bytes:
    data = event.SerializeToString()
    length = len(data).to_bytes(8, "little")
    return length + checksum(length) + data + checksum(data)


def scalars_event(step: int, values: dict[str, float]) -> Event:
    event = Event(wall_time=time.time(), step=step)
    for tag, value in values.items():
        event.summary.value.add(tag=tag, simple_value=value)
    return event


def rows_of(steps: np.ndarray, columns: dict[str, np.ndarray]) -> list[Row]:
    values = zip(*(column.tolist() for column in columns.values()), strict=True)
    return [(step, dict(zip(columns, row, strict=True))) for step, row in zip(steps.tolist(), values, strict=True)]


class TensorBoardLogger:
    def __init__(self) -> None:
        self.error: OSError | None = None
        self.file: Any = None
        # The rows of the latest step, and after an error all later ones too. A resume writes these again, whole steps
        # at a time, since that is how readers drop what an earlier file holds.
        self.rows: list[Row] = []

    def open(self, folder: Path, first_step: int, carried: list[Row], stack: ExitStack, after: str = "") -> None:
        """TensorBoard reads files by their names, so this one sorts `after` the last, whatever the clock says."""
        self.path = folder / max(f"{EVENTS}{time.time():.6f}", f"{after}.1")
        self.stack = stack
        try:
            self.file = stack.enter_context(self.path.open("w+b", buffering=0))  # so that a kill loses nothing
        except OSError as error:
            self.error = error
        self.write(encode(Event(wall_time=time.time(), file_version="brain.Event:2")))
        # Readers drop what earlier files hold from this step on.
        first_step = carried[0][0] if carried else first_step
        self.write(encode(Event(wall_time=time.time(), step=first_step, session_log={"status": "START"})))
        for step, values in carried:
            self.log(step, values)

    def current_folder(self) -> Path:
        """The open file goes along when its folder is moved. A folder that is gone from its disk is made again."""
        if self.file is None or self.path.exists():
            return self.path.parent
        open_paths = [Path(file.path) for file in psutil.Process().open_files()]
        self.path = next((path for path in open_paths if path.name == self.path.name), self.path)
        if not self.path.exists():
            with suppress(OSError):  # saving will report it
                self.path.parent.mkdir(parents=True, exist_ok=True)
                old, self.file = self.file, self.stack.enter_context(self.path.open("w+b", buffering=0))
                old.seek(0)
                shutil.copyfileobj(old, self.file)
        return self.path.parent

    def write(self, data: bytes) -> None:
        if self.error:
            return
        written = 0
        try:
            while written < len(data):  # a file at its limit takes a part, and raises only for the rest
                written += self.file.write(data[written:])
        except OSError as error:
            self.error = error
            with suppress(OSError):
                self.file.truncate(self.file.tell() - written)

    def log(self, step: int, values: dict[str, float]) -> None:
        if not self.error and self.rows and self.rows[-1][0] != step:
            self.rows.clear()
        self.rows.append((step, values))
        self.write(encode(scalars_event(step, values)))

    def log_rows(self, rows: list[Row]) -> None:
        """In one write, for steps that have no rows yet."""
        if not self.error:
            self.rows.clear()
        self.write(b"".join(encode(scalars_event(step, values)) for step, values in rows))
        self.rows += rows if self.error else rows[-1:]

    def unwritten(self, last_step: int) -> list[Row]:
        return [row for row in self.rows if row[0] <= last_step] if self.error else []
