"""The TensorBoard events of a run. What the file cannot take is kept, and a checkpoint carries it to the next file."""

import time
from contextlib import ExitStack, suppress
from io import BytesIO
from pathlib import Path

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.summary.writer.record_writer import RecordWriter

Row = tuple[int, dict[str, float]]  # a step, and values by their tags


def scalars_event(step: int, values: dict[str, float]) -> Event:
    summary = {"value": [{"tag": tag, "simple_value": value} for tag, value in values.items()]}
    return Event(wall_time=time.time(), step=step, summary=summary)


class Events:
    def __init__(self) -> None:
        self.error: OSError | None = None
        # The rows of the latest step, and after an error all later ones too. A resume writes these again, whole steps
        # at a time, since that is how readers drop what an earlier file holds.
        self.rows: list[Row] = []

    def open(self, folder: Path, first_step: int, carried: list[Row], stack: ExitStack) -> None:
        self.path = folder / f"events.out.tfevents.{time.time():.6f}"
        try:
            self.file = stack.enter_context(self.path.open("wb", buffering=0))  # unbuffered, so a kill loses nothing
        except OSError as error:
            self.error = error
        self.write(Event(wall_time=time.time(), file_version="brain.Event:2"))
        # Readers drop what earlier files hold from this step on.
        first_step = carried[0][0] if carried else first_step
        self.write(Event(wall_time=time.time(), step=first_step, session_log={"status": "START"}))
        for step, values in carried:
            self.log(step, values)

    def write(self, event: Event) -> None:
        if self.error:
            return
        record = BytesIO()
        RecordWriter(record).write(event.SerializeToString())
        data, written = record.getvalue(), 0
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
        self.write(scalars_event(step, values))

    def unwritten(self, last_step: int) -> list[Row]:
        return [row for row in self.rows if row[0] <= last_step] if self.error else []
